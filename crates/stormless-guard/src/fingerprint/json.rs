//! A form of JSON in which member order, white space and the spelling of escapes do not show.
//!
//! A library's value type would round numbers and drop repeated names, and so make two different
//! requests look alike.

use std::ops::Range;

/// Deeper JSON counts as bytes. This bounds both the stack and how often a byte is moved.
const MAX_DEPTH: usize = 64;
/// Ends a string. UTF-8 never holds it.
const END: u8 = 0xff;

/// The canonical form of `body`, unless it is not valid JSON or is too deep.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(body).ok()?;
    // The walk below relies on the text being valid.
    serde_json::from_str::<serde::de::IgnoredAny>(text).ok()?;
    let mut walk = Walk { rest: text, out: Vec::with_capacity(body.len()) };
    walk.value(0)?;
    Some(walk.out)
}

struct Walk<'a> {
    rest: &'a str,
    out: Vec<u8>,
}

impl Walk<'_> {
    /// The first byte of the next token. Separators are passed over too.
    fn peek(&mut self) -> Option<u8> {
        self.rest = self.rest.trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
        self.rest.bytes().next()
    }

    fn copy(&mut self, length: usize) -> Option<()> {
        let (token, rest) = self.rest.split_at_checked(length)?;
        self.out.extend_from_slice(token.as_bytes());
        self.rest = rest;
        Some(())
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        match self.peek()? {
            b'[' | b'{' if depth == MAX_DEPTH => None,
            b'[' => {
                self.copy(1)?;
                while self.peek()? != b']' {
                    self.value(depth + 1)?;
                }
                self.copy(1)
            }
            b'{' => self.object(depth),
            b'"' => self.string(),
            _ => {
                self.copy(
                    self.rest
                        .find([' ', '\t', '\r', '\n', ',', ']', '}'])
                        .unwrap_or(self.rest.len()),
                )?;
                self.out.push(b',');
                Some(())
            }
        }
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        self.copy(1)?;
        let start = self.out.len();
        let mut members: Vec<Range<usize>> = Vec::new();
        while self.peek()? != b'}' {
            let from = self.out.len() - start;
            self.string()?;
            self.value(depth + 1)?;
            members.push(from..self.out.len() - start);
        }
        let unsorted = self.out.split_off(start);
        let name = |member: &Range<usize>| {
            let member = &unsorted[member.clone()];
            &member[..memchr::memchr(END, member).unwrap_or_default()]
        };
        // Stable, since servers differ on which of two members with one name counts.
        members.sort_by(|a, b| name(a).cmp(name(b)));
        members.into_iter().for_each(|member| self.out.extend_from_slice(&unsorted[member]));
        self.copy(1)
    }

    fn string(&mut self) -> Option<()> {
        let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
        let decoded = strings.next()?.ok()?;
        self.rest = self.rest.get(strings.byte_offset()..)?;
        self.out.push(b'"');
        self.out.extend_from_slice(decoded.as_bytes());
        self.out.push(END);
        Some(())
    }
}
