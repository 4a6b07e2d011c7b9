//! What is stored about a request, and its answer. `docs/stores.md` describes both formats.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header, request, response};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use stormless_core::{Key, call, call::Found, http::wire};

use crate::{Body, scope::Scope};

const MAX_PATH: usize = 512;
/// The header under which [`Answer::follow_up`] is stored.
const FOLLOW_UP: HeaderName = HeaderName::from_static("stormless-follow-up");

/// Put before the binding of a record that has redirects. An older guard does not know them, and
/// would call the first request a plain misuse of its key. This way it says that it may have run.
const FOLLOWED: &str = "followed:";

/// What is kept of a keyed request: enough to recognise it, and to look its write up.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Summary {
    pub fingerprint: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub binding: Option<String>,
    pub method: String,
    pub path: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<String>,
    /// The earlier requests with this key, whose redirects led to this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub redirects: Vec<Redirect>,
}

/// An earlier request with the same key, and the redirect that it got.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Redirect {
    fingerprint: String,
    pub path: String,
    /// In base64.
    answer: String,
}

impl Redirect {
    pub(crate) fn new(fingerprint: String, path: String, answer: &[u8]) -> Self {
        Self { fingerprint, path, answer: BASE64_STANDARD.encode(answer) }
    }

    pub(crate) fn answer(&self) -> Option<Bytes> {
        BASE64_STANDARD.decode(&self.answer).ok().map(Into::into)
    }
}

/// A path as it is stored: without the key, and no longer than it need be.
pub(crate) fn masked(path: &str, key: &Key) -> String {
    let masked = path.replace(key.expose(), "{key}");
    let decoded = percent_decode_str(&masked).decode_utf8_lossy();
    let hides_key = decoded != masked && decoded.contains(key.expose());
    let mut path = if hides_key { decoded.replace(key.expose(), "{key}") } else { masked };
    path.truncate(path.floor_char_boundary(MAX_PATH));
    path
}

impl Summary {
    pub(crate) fn new(
        head: &request::Parts,
        key: &Key,
        scope: &Scope,
        fingerprint: String,
    ) -> Self {
        let id =
            wire::correlation_id(&head.headers).and_then(|id| wire::loggable(id, [key.expose()]));
        Self {
            fingerprint,
            binding: scope.binding(key),
            method: head.method.to_string(),
            path: masked(head.uri.path(), key),
            correlation_id: id.map(Into::into),
            redirects: Vec::new(),
        }
    }

    pub(crate) fn encode(&self) -> String {
        let marked = (!self.redirects.is_empty()).then(|| {
            let binding = format!("{FOLLOWED}{}", self.binding.as_deref().unwrap_or_default());
            Self { binding: Some(binding), ..self.clone() }
        });
        serde_json::to_string(marked.as_ref().unwrap_or(self))
            .expect("strings can always be written as JSON")
    }

    pub(crate) fn decode(text: &str) -> Option<Self> {
        let mut summary: Self = serde_json::from_str(text).ok()?;
        if let Some(binding) = summary.binding.as_deref().and_then(|b| b.strip_prefix(FOLLOWED)) {
            summary.binding = (!binding.is_empty()).then(|| binding.to_owned());
        }
        Some(summary)
    }

    /// The redirect that this request followed, if it followed one.
    pub(crate) fn last_redirect(&self) -> Option<Bytes> {
        self.redirects.last()?.answer()
    }

    /// The earlier request that had this fingerprint, if one did.
    pub(crate) fn redirect_of(&self, fingerprint: &str) -> Option<&Redirect> {
        self.redirects.iter().find(|earlier| earlier.fingerprint == fingerprint)
    }
}

/// Whether a stored answer with this status leaves its key unknown, for an operator to resolve. A
/// 301 or 302 is left out, as it is the usual answer to a form that was taken.
///
/// The stores' indexes of doubtful answers have the same list.
pub(crate) fn is_doubtful(status: StatusCode) -> bool {
    matches!(status.as_u16(), 307 | 308 | 408 | 429 | 500..)
}

/// A service's answer, as it is replayed.
pub(crate) struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    trailers: HeaderMap,
    /// None if it was too large to store.
    body: Option<Bytes>,
    /// For a redirect, the fingerprint of the request that may follow it.
    pub follow_up: Option<String>,
}

impl Answer {
    /// `content` is the whole body and its trailers, if they are small enough.
    pub(crate) fn new(
        head: &response::Parts,
        content: Option<(&Bytes, &HeaderMap)>,
        key_header: &HeaderName,
    ) -> Self {
        let named = wire::named_hop_by_hop(&head.headers);
        let kept = |fields: &HeaderMap| {
            let mut fields = fields.clone();
            wire::remove_hop_by_hop(&mut fields, &named);
            fields.remove(header::SET_COOKIE);
            // An echo of the key is left empty, and filled in from the request that it answers.
            if fields.contains_key(key_header) {
                fields.insert(key_header, HeaderValue::from_static(""));
            }
            fields
        };
        let mut headers = kept(&head.headers);
        headers.remove(FOLLOW_UP);
        if content.is_none() {
            for name in [header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::TRAILER] {
                headers.remove(name);
            }
        }
        let trailers = content.map(|(_, trailers)| kept(trailers)).unwrap_or_default();
        let body = content.map(|(body, _)| body.clone());
        Self { status: head.status, headers, trailers, body, follow_up: None }
    }

    pub(crate) fn status(&self) -> StatusCode {
        self.status
    }

    /// The status of an encoded answer, without decoding the rest.
    pub(crate) fn status_of(mut encoded: &[u8]) -> Option<StatusCode> {
        StatusCode::from_u16(encoded.try_get_u16().ok()?).ok()
    }

    /// What it says about its write.
    pub(crate) fn effect(&self) -> Found {
        let found = call::judge_stored_status(self.status.as_u16());
        // An outcome means that the service has relayed the answer to a call of its own. That call's
        // refusal does not say what the service had done by then.
        let is_relayed = wire::has(&self.headers, &wire::OUTCOME);
        if self.says_unknown() || (is_relayed && found == Found::Refused) {
            Found::Unknown
        } else {
            found
        }
    }

    /// Whether its key counts as unknown to operators.
    pub(crate) fn leaves_key_unknown(&self) -> bool {
        is_doubtful(self.status) || self.says_unknown()
    }

    fn says_unknown(&self) -> bool {
        wire::has_member(&self.headers, &wire::OUTCOME, "unknown")
    }

    pub(crate) fn encode(mut self) -> Bytes {
        if let Some(Ok(fingerprint)) = self.follow_up.map(HeaderValue::try_from) {
            self.headers.insert(FOLLOW_UP, fingerprint);
        }
        let mut bytes = Vec::with_capacity(256 + self.body.as_ref().map_or(0, Bytes::len));
        bytes.put_u16(self.status.as_u16());
        bytes.put_u8(self.body.is_some().into());
        for fields in [&self.headers, &self.trailers] {
            bytes.put_u32(fields.len() as u32);
            for piece in
                fields.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()])
            {
                bytes.put_u32(piece.len() as u32);
                bytes.put_slice(piece);
            }
        }
        bytes.put_slice(self.body.as_deref().unwrap_or_default());
        bytes.into()
    }

    pub(crate) fn decode(mut bytes: Bytes) -> Option<Self> {
        fn piece(bytes: &mut Bytes) -> Option<Bytes> {
            let length = bytes.try_get_u32().ok()? as usize;
            (length <= bytes.len()).then(|| bytes.split_to(length))
        }
        fn fields(bytes: &mut Bytes) -> Option<HeaderMap> {
            let mut fields = HeaderMap::new();
            for _ in 0..bytes.try_get_u32().ok()? {
                let name = HeaderName::from_bytes(&piece(bytes)?).ok()?;
                fields
                    .try_append(name, HeaderValue::from_maybe_shared(piece(bytes)?).ok()?)
                    .ok()?;
            }
            Some(fields)
        }
        let status = StatusCode::from_u16(bytes.try_get_u16().ok()?).ok()?;
        let has_body = bytes.try_get_u8().ok()? == 1;
        let (mut headers, trailers) = (fields(&mut bytes)?, fields(&mut bytes)?);
        let follow_up = wire::take(&mut headers, &FOLLOW_UP);
        let follow_up = follow_up.and_then(|value| Some(value.to_str().ok()?.to_owned()));
        Some(Self { status, headers, trailers, body: has_body.then_some(bytes), follow_up })
    }

    /// The answer to a later request, which has `key_line` in `key_header`.
    pub(crate) fn replay<B>(
        self,
        key_header: &HeaderName,
        key_line: &HeaderValue,
    ) -> Response<Body<B>> {
        let Self { status, mut headers, trailers, body, .. } = self;
        if let Some(echo) = headers.get_mut(key_header) {
            *echo = key_line.clone();
        }
        headers.insert(wire::REPLAYED, HeaderValue::from_static("true"));
        if body.is_none() {
            headers.insert(wire::BODY_OMITTED, HeaderValue::from_static("true"));
        }
        let mut response = Response::new(Body::held(body.unwrap_or_default(), trailers, None));
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }
}
