//! A field of `fstab` or of the kernel's tables, in which some characters are escaped in octal.

use std::fmt;
use std::ops::Deref;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::line_file::check_line;

/// A device, mount point or type, without escapes. It may be given with them.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Field(String);

impl TryFrom<String> for Field {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let text = unescape_argument(&text)?;
        ensure!(!text.is_empty(), "it is empty");
        ensure!(!text.starts_with('-'), "{text:?} would be read as an option");
        Ok(Self(text))
    }
}

impl Deref for Field {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Salt's users write a space as `\040` or with a backslash before it.
pub(super) fn unescape_argument(text: &str) -> Result<String> {
    let text = unescape(&text.replace("\\ ", " "));
    check_line(&text).map(|()| text)
}

pub(super) fn unescape(field: &str) -> String {
    let mut parts = field.split('\\');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let code = part.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok());
        match code.filter(u8::is_ascii) {
            Some(code) => text += &format!("{}{}", char::from(code), &part[3..]),
            None => text += &format!("\\{part}"),
        }
    }
    text
}

pub(super) fn escape(text: &str) -> String {
    let mut field = String::new();
    for it in text.chars() {
        if it.is_ascii_whitespace() || it == '\\' || it == '#' && field.is_empty() {
            field += &format!("\\{:03o}", u32::from(it));
        } else {
            field.push(it);
        }
    }
    field
}

/// A path without the slashes at its end.
pub(super) fn trimmed(path: &str) -> &str {
    Some(path.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(path)
}
