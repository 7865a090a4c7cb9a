//! Parses a request's body as JSON, YAML or a form.

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use brine_runtime::daemon::blocking;
use brine_runtime::{text as encoding, yaml};
use brine_wire::limits;
use brine_wire::value::{Map, Value, text};
use libyaml_safer::{Scanner, TokenData};
use tokio::sync::Semaphore;

use super::caller;
use super::error::HttpError;
use super::uploads::SMALL_BYTES;

/// Parsing YAML takes a hundred times its size in memory.
const MAX_YAML_BYTES: usize = 256 << 10;

/// Limits the threads and the memory that large bodies take, also those of clients that have left.
static PARSERS: Semaphore = Semaphore::const_new(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    Yaml,
    Form,
}

impl Format {
    /// Plain text is JSON, as SaltGUI sends it.
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, HttpError> {
        let label = caller::text(headers, "content-type").unwrap_or("text/plain");
        match label.split(';').next().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "application/json" | "text/plain" => Ok(Self::Json),
            "application/x-yaml" | "application/yaml" | "text/yaml" => Ok(Self::Yaml),
            "application/x-www-form-urlencoded" => Ok(Self::Form),
            _ => Err(HttpError::new(
                StatusCode::NOT_ACCEPTABLE,
                "usage",
                "the body's Content-Type must be that of JSON, YAML or a URL-encoded form",
            )),
        }
    }

    /// An empty body is null. A form is a map of texts, with a list for a repeated name.
    pub(super) async fn parse(self, body: Bytes) -> Result<Value, HttpError> {
        match body.len() {
            0 => Ok(Value::Null),
            1..=SMALL_BYTES => self.parse_now(&body),
            size if self == Self::Yaml && size > MAX_YAML_BYTES => {
                let why = format!("a YAML body has at most {MAX_YAML_BYTES} bytes; send JSON");
                return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "limit", why));
            }
            _ => {
                let permit = PARSERS.acquire().await;
                blocking(move || (self.parse_now(&body), permit).0).await
            }
        }
        .map_err(HttpError::usage)
    }

    /// No error quotes the body, which may hold a password.
    fn parse_now(self, body: &[u8]) -> Result<Value, String> {
        let body = encoding::decode(body).map_err(|_| "the body is not UTF-8")?;
        let value = match self {
            Self::Json => {
                text::parse(&body).map_err(|why| format!("the body is not JSON: {why}"))?
            }
            Self::Yaml if has_alias(&body) => {
                return Err("the body cannot use YAML's aliases".into());
            }
            Self::Yaml => yaml::load(&body).map_err(|why| {
                format!("the body is not YAML, at line {} column {}", why.line, why.column)
            })?,
            Self::Form => form(&body)?,
        };
        match value.depth() > limits::DEPTH {
            true => Err(format!("the body is nested more than {} deep", limits::DEPTH)),
            false => Ok(value),
        }
    }
}

/// With aliases, a stranger's few bytes would expand to many megabytes.
fn has_alias(yaml: &str) -> bool {
    let mut input = yaml.as_bytes();
    let mut scanner = Scanner::new();
    scanner.set_input_string(&mut input);
    let mut depth = 0_usize;
    for token in scanner.map_while(Result::ok) {
        match token.data {
            TokenData::Alias { .. } => return true,
            TokenData::FlowSequenceStart | TokenData::FlowMappingStart => depth += 1,
            TokenData::FlowSequenceEnd | TokenData::FlowMappingEnd => {
                depth = depth.saturating_sub(1)
            }
            _ => {}
        }
        // Scanning slows with the depth, and loading fails at this point anyway.
        if depth > 16 * limits::DEPTH {
            break;
        }
    }
    false
}

fn form(body: &str) -> Result<Value, String> {
    let pairs: Vec<(String, String)> =
        serde_urlencoded::from_str(body).map_err(|_| "the body is not a URL-encoded form")?;
    let mut fields = Map::new();
    for (name, text) in pairs {
        match fields.get_mut(&name) {
            Some(Value::Array(earlier)) => earlier.push(text.into()),
            Some(earlier) => *earlier = Value::Array(vec![earlier.take(), text.into()]),
            None => drop(fields.insert(name, text.into())),
        }
    }
    Ok(fields.into())
}
