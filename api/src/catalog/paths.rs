//! Request paths. However one is spelt, it costs what the path costs, or it is refused.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

const MAX_PATH_BYTES: usize = 8192;

/// A path without dot segments or doubled slashes. This is what is priced, and what the upstream gets.
#[derive(Debug, PartialEq, Eq)]
pub struct RequestPath<'a>(Cow<'a, str>);

impl<'a> RequestPath<'a> {
    /// Drops any query. The error says what is wrong with the path.
    pub fn parse(target: &'a str) -> Result<Self, &'static str> {
        let path = target.split_once('?').map_or(target, |(path, _)| path);
        if !path.starts_with('/') || path.len() > MAX_PATH_BYTES {
            return Err("the path must start with `/` and have at most 8192 bytes");
        }
        if is_plain(path) && !path.contains("//") && !path.contains("/.") {
            return Ok(Self(path.into()));
        }
        let escapes_whole =
            path.split('%').skip(1).all(|rest| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2);
        if !escapes_whole || path.contains('#') || percent_decode_str(path).any(|byte| byte.is_ascii_control()) {
            return Err("the path has a broken escape, a `#` or a control character");
        }
        let mut kept = Vec::new();
        let mut ends_in_slash = false;
        for segment in path.split('/') {
            let decoded = fold(segment);
            ends_in_slash = matches!(&*decoded, "" | "." | "..");
            if decoded == ".." {
                kept.pop().ok_or("the path climbs above `/`")?;
            } else if !ends_in_slash {
                if loose_parts(&decoded).any(|part| matches!(part, "." | "..")) {
                    return Err("the path hides a dot segment behind an escape or a `;`");
                }
                kept.push(segment);
            }
        }
        let slash = if ends_in_slash && !kept.is_empty() { "/" } else { "" };
        Ok(Self(format!("/{}{slash}", kept.join("/")).into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether `target` has dot segments. A server that gets it as it is may not resolve them.
    pub fn has_dot_segments(target: &str) -> bool {
        target.split('?').take(1).flat_map(|path| path.split('/')).any(|segment| matches!(&*fold(segment), "." | ".."))
    }

    /// Decoded and in lower case.
    pub(super) fn segments(&self) -> smallvec::SmallVec<[Cow<'_, str>; 8]> {
        self.0.split('/').filter(|segment| !segment.is_empty()).map(fold).collect()
    }

    /// The segments as servers read them that take `%2F` or `\` for `/`, or drop `;` parameters, if those differ.
    pub(super) fn loose_readings(&self) -> Vec<Vec<String>> {
        let segments = self.segments();
        if !segments.iter().any(|segment| segment.contains(['/', '\\', ';'])) {
            return Vec::new();
        }
        let reading = |parts: fn(&str) -> Vec<&str>| {
            segments
                .iter()
                .flat_map(|segment| parts(segment))
                .filter(|part| !part.is_empty())
                .map(String::from)
                .collect()
        };
        vec![
            reading(|segment| loose_parts(segment).collect()),
            reading(|segment| segment.split(['/', '\\']).collect()),
            reading(|segment| segment.split(';').take(1).collect()),
        ]
    }
}

fn is_plain(text: &str) -> bool {
    text.bytes()
        .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || matches!(byte, b'/' | b'-' | b'_' | b'.'))
}

pub(super) fn fold(segment: &str) -> Cow<'_, str> {
    if is_plain(segment) {
        segment.into()
    } else {
        percent_decode_str(segment).decode_utf8_lossy().to_lowercase().into()
    }
}

fn loose_parts(segment: &str) -> impl Iterator<Item = &str> {
    segment.split(['/', '\\']).filter_map(|part| part.split(';').next())
}
