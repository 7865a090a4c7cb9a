//! The `headers` of a `url` source, whose values may be secrets in files.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use brine_runtime::config::Secret;
use brine_runtime::text;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::resources::readers::error::ReadError;
use crate::resources::readers::file;

const MAX_VALUE_BYTES: u64 = 32 << 10;

/// An error hides any run of this many bytes that is also in a secret.
const MIN_HIDDEN_BYTES: usize = 8;

/// Headers that describe the client, and say nothing of who it is.
const PUBLIC: [&str; 5] =
    ["accept", "accept-encoding", "accept-language", "content-type", "user-agent"];

#[derive(Debug, Clone)]
pub(crate) enum HeaderValue {
    Text(Secret),
    File(SecretFile),
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SecretFile {
    file: PathBuf,
    /// Goes before the file's text, as `Bearer ` does.
    #[serde(default)]
    prefix: String,
}

impl<'de> Deserialize<'de> for HeaderValue {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        // Asking for text keeps a value such as `1.10` as it was written.
        from.deserialize_str(HeaderVisitor)
    }
}

struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = HeaderValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text or {file: PATH}")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<HeaderValue, E> {
        Ok(HeaderValue::Text(text.to_owned().into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<HeaderValue, A::Error> {
        SecretFile::deserialize(MapAccessDeserializer::new(entries)).map(HeaderValue::File)
    }
}

impl HeaderValue {
    pub(crate) fn check(&self, name: &str) -> Result<(), &'static str> {
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
        if name.is_empty() || !name.chars().all(is_in_name) {
            return Err("a header's name has only letters, digits and punctuation such as `-`");
        }
        match self.as_written().contains(char::is_control) {
            true => Err("a header's value must be one line"),
            false => Ok(()),
        }
    }

    /// The part of the value that is in the settings.
    pub(crate) fn as_written(&self) -> &str {
        match self {
            Self::Text(text) => text.expose().trim(),
            Self::File(file) => &file.prefix,
        }
    }

    /// Returns the value. A relative path starts from `dir`.
    pub(super) fn read(&self, name: &str, dir: &Path) -> Result<Secret, ReadError> {
        let Self::File(SecretFile { file, prefix }) = self else {
            return Ok(self.as_written().to_owned().into());
        };
        let path = dir.join(file);
        let secret = read_line(&path).map_err(|why| {
            ReadError::Message(format!("the file {} of the header {name}: {why}", path.display()))
        })?;
        Ok(format!("{prefix}{secret}").into())
    }
}

fn read_line(path: &Path) -> Result<String, String> {
    let (file, mut bytes) = (file::open(path).map_err(|error| error.to_string())?, Vec::new());
    file.take(MAX_VALUE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_VALUE_BYTES {
        return Err(format!("it has more than {} KiB", MAX_VALUE_BYTES >> 10));
    }
    match text::decode(&bytes).map_err(|error| error.to_string())?.trim() {
        "" => Err("it is empty".into()),
        text if text.contains(char::is_control) => {
            Err("it must have one line of text, which is the header's value".into())
        }
        text => Ok(text.into()),
    }
}

pub(super) fn is_public(name: &str) -> bool {
    PUBLIC.iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// Removes secrets from a message, which may quote part of a page that repeats the request.
pub(super) fn hide<'a>(message: &str, secrets: impl Iterator<Item = &'a str>) -> String {
    let mut is_hidden = vec![false; message.len()];
    for secret in secrets.filter(|it| it.len() >= MIN_HIDDEN_BYTES / 2).map(str::as_bytes) {
        let length = secret.len().min(MIN_HIDDEN_BYTES);
        for (start, run) in message.as_bytes().windows(length).enumerate() {
            if memchr::memmem::find(secret, run).is_some() {
                is_hidden[start..start + length].fill(true);
            }
        }
    }
    message.char_indices().map(|(at, c)| if is_hidden[at] { '*' } else { c }).collect()
}
