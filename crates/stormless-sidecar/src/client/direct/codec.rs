//! HTTP/1.1 messages as bytes, with no I/O. httparse reads heads and chunk sizes, and this file
//! decides where a body ends (RFC 9112, section 6.3). Tests compare it with hyper.

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version, header};
use httparse::Status;

pub const MAX_HEADERS: usize = 500;
/// The same as hyper's limit.
const MAX_HEAD_BYTES: usize = 8192 + 4096 * 100;
/// For a chunk's size line, and for all trailers together.
const MAX_LINE_BYTES: usize = 16 << 10;

/// Why a response cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalid {
    TooLarge,
    Malformed,
}

/// Writes a request's line and headers, without the empty line that ends them.
pub fn encode_head(out: &mut Vec<u8>, method: &Method, target: &str, headers: &HeaderMap) {
    out.extend_from_slice(method.as_str().as_bytes());
    out.push(b' ');
    out.extend_from_slice(target.as_bytes());
    out.extend_from_slice(b" HTTP/1.1\r\n");
    for (name, value) in headers {
        encode_header(out, name.as_str(), value.as_bytes());
    }
}

#[inline]
pub fn encode_header(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

/// The head of a response.
#[derive(Debug)]
pub struct Head {
    pub response: Response<()>,
    /// Its reason phrase, unless that is the usual one.
    pub reason: Option<Bytes>,
    pub body: BodyDecoder,
    /// Whether the connection may carry another request once the body has ended.
    pub is_reusable: bool,
}

/// Whether it is worth decoding `buffer` again, now that it has grown past `checked` bytes. Decoding
/// after every read would take quadratic time for a head that trickles in.
pub fn may_hold_head(buffer: &[u8], checked: usize) -> bool {
    let new = &buffer[checked.saturating_sub(2)..];
    buffer.len() >= MAX_HEAD_BYTES
        || new.windows(2).any(|it| it == b"\n\n")
        || new.windows(3).any(|it| it == b"\n\r\n")
}

/// Takes the head of the final response off `buffer`, along with any 1xx responses before it.
/// Returns None while it is incomplete. The response to a HEAD request has no body.
pub fn decode_head(buffer: &mut BytesMut, is_to_head: bool) -> Result<Option<Head>, Invalid> {
    loop {
        let mut fields = [const { std::mem::MaybeUninit::uninit() }; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut []);
        // RFC 9112 (section 5) has a proxy repair these two mistakes. Refusing the response would
        // leave its write unknown.
        let status = httparse::ParserConfig::default()
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .parse_response_with_uninit_headers(&mut parsed, buffer, &mut fields);
        let length = match status {
            Ok(Status::Complete(length)) => length,
            Ok(Status::Partial) if buffer.len() < MAX_HEAD_BYTES => return Ok(None),
            Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                return Err(Invalid::TooLarge);
            }
            Err(_) => return Err(Invalid::Malformed),
        };
        let head = match parsed.code {
            Some(100 | 102..=199) => None,
            _ => Some(read_head(&parsed, &buffer[..length], is_to_head)?),
        };
        buffer.advance(length);
        if head.is_some() {
            return Ok(head);
        }
    }
}

/// `raw` is the text that `parsed` points into.
fn read_head(
    parsed: &httparse::Response<'_, '_>,
    raw: &[u8],
    is_to_head: bool,
) -> Result<Head, Invalid> {
    let status = StatusCode::from_u16(parsed.code.unwrap_or(0)).map_err(|_| Invalid::Malformed)?;
    let version = if parsed.version == Some(1) { Version::HTTP_11 } else { Version::HTTP_10 };
    // The values share one copy of the head, so they do not keep the connection's buffer alive.
    let copy = Bytes::copy_from_slice(raw);
    let copied = |part: &[u8]| match (part.as_ptr() as usize).checked_sub(raw.as_ptr() as usize) {
        Some(start) if !part.is_empty() => copy.slice(start..start + part.len()),
        _ => Bytes::new(),
    };
    // The room is for `Via`.
    let mut headers = HeaderMap::with_capacity(parsed.headers.len() + 1);
    let mut framing = Framing::default();
    for field in parsed.headers.iter() {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(|_| Invalid::TooLarge)?;
        // This is the usual line, and only this connection has any use for it.
        if name == header::CONNECTION && field.value.eq_ignore_ascii_case(b"keep-alive") {
            framing.says_keep_alive = true;
            continue;
        }
        let value = HeaderValue::from_maybe_shared(copied(field.value))
            .or_else(|_| HeaderValue::from_bytes(&unfold(field.value)))
            .map_err(|_| Invalid::Malformed)?;
        framing.note(&name, &value);
        headers.append(name, value);
    }
    let has_no_body = is_to_head || matches!(status.as_u16(), 101 | 204 | 304);
    let body = if has_no_body { State::Ended } else { framing.body(version)? };
    let is_reusable = framing.is_reusable(version) && body != State::UntilClose;
    if framing.is_chunked.is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    let reason = parsed.reason.filter(|reason| Some(*reason) != status.canonical_reason());
    let mut response = Response::new(());
    (*response.status_mut(), *response.version_mut()) = (status, version);
    *response.headers_mut() = headers;
    let reason = reason.map(|reason| Bytes::copy_from_slice(reason.as_bytes()));
    Ok(Head { response, reason, body: BodyDecoder(body), is_reusable })
}

/// Joins the lines of a folded header with spaces.
fn unfold(value: &[u8]) -> Vec<u8> {
    value.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).collect::<Vec<_>>().join(&b' ')
}

/// What a response's headers say about its body and its connection.
#[derive(Default)]
struct Framing {
    /// Whether the last transfer coding is `chunked`, if there is any.
    is_chunked: Option<bool>,
    /// An error unless every stated length is the same number.
    length: Option<Result<u64, Invalid>>,
    says_close: bool,
    says_keep_alive: bool,
}

impl Framing {
    fn note(&mut self, name: &HeaderName, value: &HeaderValue) {
        // A value that is not ASCII has no members that mean anything.
        let members = || {
            let text = if value.as_bytes().is_ascii() { value.as_bytes() } else { b"" };
            text.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
        };
        match *name {
            header::CONTENT_LENGTH => {
                for length in members().map(parse_length) {
                    let agrees = self.length.is_none_or(|earlier| earlier == length);
                    self.length = Some(if agrees { length } else { Err(Invalid::Malformed) });
                }
            }
            header::TRANSFER_ENCODING => {
                self.is_chunked =
                    members().next_back().map(|it| it.eq_ignore_ascii_case(b"chunked"));
            }
            header::CONNECTION => {
                self.says_close |= members().any(|it| it.eq_ignore_ascii_case(b"close"));
                self.says_keep_alive |= members().any(|it| it.eq_ignore_ascii_case(b"keep-alive"));
            }
            _ => {}
        }
    }

    fn body(&self, version: Version) -> Result<State, Invalid> {
        match (self.is_chunked, self.length) {
            (Some(_), _) if version == Version::HTTP_10 => Err(Invalid::Malformed),
            (Some(true), _) => Ok(State::ChunkSize),
            (Some(false), _) | (None, None) => Ok(State::UntilClose),
            (None, Some(Ok(0))) => Ok(State::Ended),
            (None, Some(length)) => length.map(State::Sized),
        }
    }

    fn is_reusable(&self, version: Version) -> bool {
        // A hop in between may have gone by the other of the two headers.
        let is_ambiguous = self.is_chunked.is_some() && self.length.is_some();
        !self.says_close && !is_ambiguous && (version == Version::HTTP_11 || self.says_keep_alive)
    }
}

fn parse_length(digits: &[u8]) -> Result<u64, Invalid> {
    let add_digit = |sum: u64, digit: &u8| {
        sum.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into())
    };
    match digits.iter().try_fold(0, add_digit) {
        // hyper, which passes the response on, gives the two largest numbers meanings of its own.
        Some(length) if !digits.is_empty() && length < u64::MAX - 1 => Ok(length),
        _ => Err(Invalid::Malformed),
    }
}

/// Reads a response's body.
#[derive(Debug)]
pub struct BodyDecoder(State);

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// This many bytes are left.
    Sized(u64),
    UntilClose,
    ChunkSize,
    /// This many bytes of a chunk are left.
    Chunk(u64),
    ChunkEnd,
    Trailers,
    Ended,
}

/// What comes next in a body.
#[derive(Debug)]
pub enum Piece {
    Data(Bytes),
    Trailers(HeaderMap),
    /// The buffer needs more bytes first.
    Incomplete,
    End,
}

impl BodyDecoder {
    /// The bytes that are left, if that is known.
    pub fn remaining(&self) -> Option<u64> {
        match self.0 {
            State::Sized(left) => Some(left),
            State::Ended => Some(0),
            _ => None,
        }
    }

    /// Whether closing the connection is what ends this body. Otherwise a close cuts it short.
    pub fn ends_at_close(&self) -> bool {
        self.0 == State::UntilClose
    }

    /// Takes the next piece off `buffer`.
    pub fn next(&mut self, buffer: &mut BytesMut) -> Result<Piece, Invalid> {
        loop {
            match self.0 {
                State::Ended => return Ok(Piece::End),
                _ if buffer.is_empty() => return Ok(Piece::Incomplete),
                State::UntilClose => return Ok(Piece::Data(buffer.split().freeze())),
                State::Sized(left) => {
                    return Ok(self.data(buffer, left, State::Sized, State::Ended));
                }
                State::Chunk(left) => {
                    return Ok(self.data(buffer, left, State::Chunk, State::ChunkEnd));
                }
                State::ChunkSize => match chunk_size(buffer)? {
                    Some(0) => self.0 = State::Trailers,
                    Some(size) => self.0 = State::Chunk(size),
                    None => return Ok(Piece::Incomplete),
                },
                State::ChunkEnd => match buffer[..] {
                    [b'\r', b'\n', ..] => {
                        buffer.advance(2);
                        self.0 = State::ChunkSize;
                    }
                    [b'\r'] => return Ok(Piece::Incomplete),
                    _ => return Err(Invalid::Malformed),
                },
                State::Trailers => {
                    let Some(trailers) = trailers(buffer)? else { return Ok(Piece::Incomplete) };
                    self.0 = State::Ended;
                    if !trailers.is_empty() {
                        return Ok(Piece::Trailers(trailers));
                    }
                }
            }
        }
    }

    /// Takes up to `left` bytes. The next state is `more` of what is then left, or else `done`.
    fn data(
        &mut self,
        buffer: &mut BytesMut,
        left: u64,
        more: fn(u64) -> State,
        done: State,
    ) -> Piece {
        let count = buffer.len().min(usize::try_from(left).unwrap_or(usize::MAX));
        self.0 = if left == count as u64 { done } else { more(left - count as u64) };
        Piece::Data(buffer.split_to(count).freeze())
    }
}

/// The length of the line at the start of `bytes`, with its CRLF, once all of it is there.
/// Parsers disagree on a bare CR or LF, so a line that has one is refused.
fn line_length(bytes: &[u8]) -> Result<Option<usize>, Invalid> {
    let Some(end) = bytes.iter().position(|byte| matches!(byte, b'\r' | b'\n')) else {
        return if bytes.len() < MAX_LINE_BYTES { Ok(None) } else { Err(Invalid::TooLarge) };
    };
    match bytes[end..] {
        [b'\r', b'\n', ..] => Ok(Some(end + 2)),
        [b'\r'] => Ok(None),
        _ => Err(Invalid::Malformed),
    }
}

fn chunk_size(buffer: &mut BytesMut) -> Result<Option<u64>, Invalid> {
    let Some(length) = line_length(buffer)? else { return Ok(None) };
    // httparse takes at most 16 digits, so zeros in front are left out.
    let zeros =
        buffer.windows(2).take_while(|it| it[0] == b'0' && it[1].is_ascii_hexdigit()).count();
    match httparse::parse_chunk_size(&buffer[zeros..length]) {
        // It also reads a line with no digit as zero, which would end the body.
        Ok(Status::Complete((_, size))) if buffer[0].is_ascii_hexdigit() => {
            buffer.advance(length);
            Ok(Some(size))
        }
        _ => Err(Invalid::Malformed),
    }
}

fn trailers(buffer: &mut BytesMut) -> Result<Option<HeaderMap>, Invalid> {
    let (mut length, mut count) = (0, 0);
    loop {
        let Some(line) = line_length(&buffer[length..])? else { return Ok(None) };
        length += line;
        if line == 2 {
            break;
        }
        count += 1;
        if length > MAX_LINE_BYTES || count > MAX_HEADERS {
            return Err(Invalid::TooLarge);
        }
    }
    let (mut fields, mut trailers) = (vec![httparse::EMPTY_HEADER; count], HeaderMap::new());
    let Ok(Status::Complete((_, fields))) = httparse::parse_headers(&buffer[..length], &mut fields)
    else {
        return Err(Invalid::Malformed);
    };
    for field in fields {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(|_| Invalid::Malformed)?;
        trailers
            .append(name, HeaderValue::from_bytes(field.value).map_err(|_| Invalid::Malformed)?);
    }
    buffer.advance(length);
    Ok(Some(trailers))
}
