//! Stops untrusted text from controlling a terminal or forging a line.

use std::borrow::Cow;

/// Replaces each [unsafe character](is_unsafe_char) with `?`, so the result is one line.
pub fn sanitize(text: &str) -> Cow<'_, str> {
    replace(text, is_unsafe_char)
}

/// Like [`sanitize`], but keeps newlines and tabs.
pub fn sanitize_lines(text: &str) -> Cow<'_, str> {
    replace(text, |c| is_unsafe_char(c) && !matches!(c, '\n' | '\t'))
}

/// Wraps `text` at `width` characters. A longer word gets its own line.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => {
                line.extend([" ", word])
            }
            _ => lines.push(word.into()),
        }
    }
    lines
}

/// Escapes each [unsafe character](is_unsafe_char) in compact JSON.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    if is_plain_ascii(json) {
        return Cow::Borrowed(json);
    }
    let escape = |c| if is_unsafe_char(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Cow::Owned(json.chars().map(escape).collect())
}

/// Whether `c` is a control character (C0, DEL or C1), a Unicode line break, or a bidirectional
/// override.
pub fn is_unsafe_char(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether `text` is all printable ASCII. Having no early exit lets the compiler vectorise it.
pub fn is_plain_ascii(text: &str) -> bool {
    text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'))
}

fn replace(text: &str, unwanted: impl Fn(char) -> bool) -> Cow<'_, str> {
    if is_plain_ascii(text) || !text.contains(&unwanted) {
        return Cow::Borrowed(text);
    }
    Cow::Owned(text.replace(unwanted, "?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_overrides_become_question_marks() {
        let text = "é\u{1b}[2J\r\n\t\u{7f}\u{9b}\u{202e}東";
        assert_eq!(sanitize(text), "é?[2J??????東");
        assert_eq!(sanitize_lines(text), "é?[2J?\n\t???東");
    }
}
