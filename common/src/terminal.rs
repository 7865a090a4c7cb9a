//! Keeps text that others wrote from driving a terminal or forging a line.

use std::borrow::Cow;

/// `text` on one line, with `?` for each character that [`is_hazard`].
pub fn neutralise(text: &str) -> Cow<'_, str> {
    replace(text, is_hazard)
}

/// As [`neutralise`], but newlines and tabs stay.
pub(crate) fn neutralise_lines(text: &str) -> Cow<'_, str> {
    replace(text, |c| is_hazard(c) && !matches!(c, '\n' | '\t'))
}

/// The words of `text` in lines of at most `width` characters. A longer word has a line to itself.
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

/// Compact JSON with the same meaning, in which each character that [`is_hazard`] is an escape.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    if is_plain_ascii(json) {
        return Cow::Borrowed(json);
    }
    let escape = |c| if is_hazard(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Cow::Owned(json.chars().map(escape).collect())
}

/// Control characters (C0, DEL and C1), Unicode's own line breaks, and the characters that
/// override the direction of the text after them.
pub fn is_hazard(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether `text` is all printable ASCII. Having no early exit lets the compiler vectorise it.
pub(crate) fn is_plain_ascii(text: &str) -> bool {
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
        assert_eq!(neutralise(text), "é?[2J??????東");
        assert_eq!(neutralise_lines(text), "é?[2J?\n\t???東");
    }
}
