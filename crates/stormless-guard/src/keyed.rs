//! A keyed request, read whole and fingerprinted.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Uri, request::Parts};
use stormless_core::{__private::KeyInternals, Key};

use crate::{
    admission::Reserved, answer::Summary, body, builder::Shared, fingerprint::Subject,
    refusal::Refusal, scope::Scope, store::KeyId,
};

/// A larger body is hashed off the runtime's threads.
const INLINE_HASH_LIMIT: usize = 64 << 10;

/// A keyed request, once its body has been read.
pub(crate) struct Keyed {
    pub id: KeyId,
    pub summary: Summary,
    /// The key's header, as the caller spelt it.
    pub key_line: HeaderValue,
    subject: Subject,
    content: Content,
}

/// A body, and the memory that it counts against.
#[derive(Clone)]
struct Content {
    /// In pieces, which are joined only while they are hashed.
    data: Vec<Bytes>,
    _memory: Arc<Reserved>,
}

impl Keyed {
    pub(crate) async fn new(
        guard: &Shared,
        head: &Parts,
        (key, scope): (&Key, &Scope),
        (data, memory): (Vec<Bytes>, Reserved),
    ) -> Result<Self, Refusal> {
        let (subject, content) = (Subject::of(head), Content { data, _memory: Arc::new(memory) });
        let fingerprint =
            fingerprint(guard, &subject, &content).await.ok_or(Refusal::Overloaded)?;
        let key_line = head.headers.get(&guard.settings.key_header).unwrap_or(key.header_value());
        Ok(Self {
            id: scope.id_of(key),
            summary: Summary::new(head, key, scope, fingerprint),
            key_line: key_line.clone(),
            subject,
            content,
        })
    }

    pub(crate) fn uri(&self) -> &Uri {
        &self.subject.uri
    }

    /// The fingerprint that this request would have at `uri`.
    pub(crate) async fn fingerprint_at(&self, guard: &Shared, uri: Uri) -> Option<String> {
        let mut subject = self.subject.clone();
        subject.uri = uri;
        fingerprint(guard, &subject, &self.content).await
    }
}

/// None only if the runtime is shutting down.
async fn fingerprint(guard: &Shared, subject: &Subject, content: &Content) -> Option<String> {
    if content.data.iter().map(Bytes::len).sum::<usize>() <= INLINE_HASH_LIMIT {
        return Some(subject.fingerprint(&body::join(&content.data)));
    }
    // The place and the memory stay taken until the hash is done, even if the caller leaves.
    let place = guard.hashers.clone().acquire_owned().await;
    let (subject, content) = (subject.clone(), content.clone());
    let hash = move || {
        let (_place, content) = (place, content);
        subject.fingerprint(&body::join(&content.data))
    };
    tokio::task::spawn_blocking(hash).await.ok()
}
