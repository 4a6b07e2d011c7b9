//! The request's body: an argument, a file or standard input, byte for byte.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    io::Read,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::sync::mpsc;

use crate::exit::Usage;

const CHUNK: usize = 64 << 10;

#[derive(Default)]
pub struct Payload {
    /// The bytes that have been read already. For a small body, that is all of it.
    start: Bytes,
    rest: Rest,
}

#[derive(Default)]
enum Rest {
    #[default]
    None,
    Streamed {
        chunks: mpsc::Receiver<io::Result<Bytes>>,
        left: Option<u64>,
    },
    /// The stream was given to a request, and cannot be sent again.
    Consumed,
}

impl Payload {
    /// Reads a body of up to `limit` bytes whole, so that it has a length. A larger one streams.
    pub fn open(argument: &OsStr, limit: u64) -> Result<Self, Usage> {
        let bytes = argument.as_encoded_bytes();
        let Some(path) = bytes.strip_prefix(b"@") else {
            return Ok(Self { start: bytes.to_vec().into(), rest: Rest::None });
        };
        let path = str::from_utf8(path)
            .map_err(|_| Usage::new("the name of the body's file is not UTF-8"))?;
        let unreadable = |error| Usage::new(format!("cannot read the body from {path}: {error}"));
        let (mut source, size): (Box<dyn Read + Send>, _) = if path == "-" {
            (Box::new(io::stdin()), None)
        } else {
            let file = File::open(path).map_err(unreadable)?;
            let size = file
                .metadata()
                .ok()
                .filter(|metadata| metadata.is_file())
                .map(|metadata| metadata.len());
            (Box::new(file), size)
        };
        let mut start = Vec::new();
        let read = source
            .by_ref()
            .take(limit.saturating_add(1))
            .read_to_end(&mut start)
            .map_err(unreadable)? as u64;
        if read <= limit {
            return Ok(Self { start: start.into(), rest: Rest::None });
        }
        let (sender, chunks) = mpsc::channel(2);
        std::thread::Builder::new().spawn(move || pump(source, &sender))?;
        Ok(Self {
            start: start.into(),
            rest: Rest::Streamed { chunks, left: size.and_then(|size| size.checked_sub(read)) },
        })
    }

    /// Returns the body to send. A buffered body is copied, so that a redirect can send it again. A
    /// streamed one is moved out.
    pub fn take_for_request(&mut self) -> Self {
        match self.rest {
            Rest::None => Self { start: self.start.clone(), rest: Rest::None },
            _ => std::mem::replace(self, Self { start: Bytes::new(), rest: Rest::Consumed }),
        }
    }

    pub fn is_consumed(&self) -> bool {
        matches!(self.rest, Rest::Consumed)
    }

    pub fn is_empty(&self) -> bool {
        self.start.is_empty() && !matches!(self.rest, Rest::Streamed { .. })
    }
}

/// The bytes that `argument` stands for, as with `-d`.
pub fn read_whole(argument: &OsStr, limit: u64) -> Result<Bytes, Usage> {
    match Payload::open(argument, limit)? {
        Payload { start, rest: Rest::None } => Ok(start),
        _ => Err(Usage::new(format!("the body is over {} MiB", limit >> 20))),
    }
}

/// Sends the rest of `source` to the body, chunk by chunk. It blocks, so it runs on its own thread.
fn pump(mut source: impl Read, sender: &mpsc::Sender<io::Result<Bytes>>) {
    let mut buffer = vec![0; CHUNK];
    loop {
        let chunk = match source.read(&mut buffer) {
            Ok(0) => return,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => read.map(|length| Bytes::copy_from_slice(&buffer[..length])),
        };
        if sender.blocking_send(chunk).is_err() {
            return;
        }
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        let Rest::Streamed { chunks, left } = &mut self.rest else { return Poll::Ready(None) };
        let chunk = ready!(chunks.poll_recv(cx)).transpose()?;
        if let Some(left) = left {
            // The length has been sent as Content-Length, so the file must not grow or shrink.
            match &chunk {
                Some(chunk) if chunk.len() as u64 <= *left => *left -= chunk.len() as u64,
                None if *left == 0 => {}
                _ => {
                    return Poll::Ready(Some(Err(io::Error::other(
                        "the file changed while it was sent",
                    ))));
                }
            }
        }
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = if let Rest::Streamed { left, .. } = self.rest { left } else { Some(0) };
        rest.map(|rest| SizeHint::with_exact(rest + self.start.len() as u64)).unwrap_or_default()
    }
}
