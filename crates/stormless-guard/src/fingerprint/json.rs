//! A form of JSON in which member order, white space and the spelling of escapes do not show.
//!
//! A library's value type would round numbers and drop repeated names, and so make two different
//! requests look alike.

use std::ops::Range;

/// Deeper JSON counts as bytes. This bounds the stack.
const MAX_DEPTH: usize = 64;
/// An object up to this size is sorted where it is. Doing so for a larger one would move its bytes
/// once more for each object around it.
const SMALL: usize = 256;
/// Ends a string. UTF-8 never holds it.
const END: u8 = 0xff;

/// The canonical form of `body`, unless it is not valid JSON or is too deep.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(body).ok()?;
    // The walk below relies on the text being valid.
    serde_json::from_str::<serde::de::IgnoredAny>(text).ok()?;
    let mut walk = Walk { rest: text, out: Vec::with_capacity(body.len()), unsorted: Vec::new() };
    walk.value(0)?;
    if walk.unsorted.is_empty() {
        return Some(walk.out);
    }
    walk.unsorted.sort_by_key(|object| object.span.start);
    let mut sorted = Vec::with_capacity(walk.out.len());
    walk.write_sorted(0..walk.out.len(), &mut sorted);
    Some(sorted)
}

struct Walk<'a> {
    rest: &'a str,
    out: Vec<u8>,
    /// The large objects in `out` whose members are not in order.
    unsorted: Vec<Object>,
}

struct Object {
    /// From its opening brace up to its closing one.
    span: Range<usize>,
    /// Its members, in the order in which they belong.
    members: Vec<Range<usize>>,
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
            let from = self.out.len();
            self.string()?;
            self.value(depth + 1)?;
            members.push(from..self.out.len());
        }
        let name = |member: &Range<usize>| {
            let member = &self.out[member.clone()];
            &member[..memchr::memchr(END, member).unwrap_or_default()]
        };
        if !members.is_sorted_by_key(name) {
            // Stable, since servers differ on which of two members with one name counts.
            members.sort_by_key(name);
            let end = self.out.len();
            if end - start > SMALL {
                self.unsorted.push(Object { span: start - 1..end, members });
            } else {
                members.into_iter().for_each(|member| self.out.extend_from_within(member));
                self.out.drain(start..end);
            }
        }
        self.copy(1)
    }

    /// Copies `range` of the output to `sorted`, and puts the members of large objects in order.
    fn write_sorted(&self, mut range: Range<usize>, sorted: &mut Vec<u8>) {
        loop {
            let next = self.unsorted.partition_point(|object| object.span.start < range.start);
            match self.unsorted.get(next) {
                Some(Object { span, members }) if span.start < range.end => {
                    sorted.extend_from_slice(&self.out[range.start..=span.start]);
                    members.iter().for_each(|member| self.write_sorted(member.clone(), sorted));
                    range.start = span.end;
                }
                _ => return sorted.extend_from_slice(&self.out[range]),
            }
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A value as it is sent, and as format 1 defines its canonical form.
    fn random_value(dice: &mut fastrand::Rng, depth: u32) -> (String, Vec<u8>) {
        let string =
            |text: String| (format!("\"{text}\""), [b"\"", text.as_bytes(), &[END]].concat());
        let (kind, count) = (dice.u8(..4), dice.usize(..5));
        if depth == 0 || kind == 0 {
            return string("x".repeat(dice.usize(..120)));
        }
        let mut parts: Vec<_> =
            (0..count).map(|_| (dice.char('a'..='d'), random_value(dice, depth - 1))).collect();
        let is_array = kind == 1;
        let mut texts = Vec::new();
        for (name, (text, form)) in parts.iter_mut() {
            if !is_array {
                let (name_text, name_form) = string(name.to_string());
                (*text, *form) = (format!("{name_text}: {text}"), [&name_form[..], form].concat());
            }
            texts.push(text.clone());
        }
        parts.sort_by_key(|(name, _)| (!is_array).then_some(*name));
        let forms: Vec<u8> = parts.into_iter().flat_map(|(_, (_, form))| form).collect();
        let (open, close) = if is_array { ("[", "]") } else { ("{", "}") };
        let form = [open.as_bytes(), &forms, close.as_bytes()].concat();
        (format!("{open}{}{close}", texts.join(", ")), form)
    }

    #[test]
    fn small_and_large_objects_at_any_depth_get_the_same_form() {
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (text, form) = random_value(&mut dice, 5);
            assert!(canonical(text.as_bytes()) == Some(form), "{text}");
        }
    }
}
