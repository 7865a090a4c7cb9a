//! HTTP requests with the arguments and the return of Salt's `http.query`.

mod curl;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_runtime::url::redact;
use brine_runtime::{arguments, python, yaml};
use brine_wire::value::{Map, Value, json, text};
use brine_wire::{Argument, Call};
use serde::Deserialize;

use crate::Exec;
use crate::download::is_http_url;
use crate::filesystem::write_atomically;
use curl::Response;

/// The arguments that Salt acts on and that cannot be true or set.
const UNSUPPORTED: [&str; 10] = [
    "cookies",
    "data_render",
    "formdata",
    "handle",
    "header_callback",
    "header_render",
    "headers_out",
    "persist_session",
    "stream",
    "streaming_callback",
];

/// The arguments that choose how Salt sends and logs a request, and not what it sends.
const ACCEPTED: [&str; 3] = ["backend", "decode_body", "hide_fields"];

/// The pause between attempts if none is given.
const DEFAULT_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Request {
    method: Option<String>,
    params: Map,
    data: Value,
    data_file: Option<PathBuf>,
    header_dict: BTreeMap<String, String>,
    header_list: OneOrMany<String>,
    header_file: Option<PathBuf>,
    username: Option<String>,
    password: Option<Secret>,
    auth: Vec<Secret>,
    decode: bool,
    decode_type: Option<DecodeType>,
    pub status: bool,
    headers: bool,
    pub text: bool,
    pub test: bool,
    pub test_url: Option<String>,
    opts: Timeouts,
    ca_bundle: Option<String>,
    verify_ssl: Option<bool>,
    /// The client's certificate, and its key if that is another file.
    cert: OneOrMany<String>,
    text_out: Option<PathBuf>,
    decode_out: Option<PathBuf>,
    agent: Option<String>,
    raise_error: Option<bool>,
    request_interval: Option<f64>,
}

/// In seconds.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeouts {
    http_connect_timeout: Option<f64>,
    http_request_timeout: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum DecodeType {
    Auto,
    Json,
    Yaml,
    Plain,
}

pub fn check_url(url: &str) -> Result<()> {
    ensure!(is_http_url(&url.to_lowercase()), "{:?} is not an http or https URL", redact(url));
    Ok(())
}

impl Request {
    /// Also returns the names of the arguments that mean nothing, which Salt ignores.
    pub fn bind(function: &str, given: Vec<(String, Argument)>) -> Result<(Self, Vec<String>)> {
        let (mut kwargs, mut ignored) = (Vec::new(), Vec::new());
        for (name, argument) in given.into_iter().filter(|(_, it)| !it.value.is_null()) {
            if arguments::names::<Self>().contains(&&*name) {
                kwargs.push((name, argument));
            } else if UNSUPPORTED.contains(&&*name) {
                ensure!(
                    !python::is_true(&argument.value),
                    "{function}: the argument `{name}` is not supported"
                );
            } else if !ACCEPTED.contains(&&*name) {
                ignored.push(name);
            }
        }
        Ok((
            arguments::bind(&Call { function: function.into(), args: Vec::new(), kwargs })?,
            ignored,
        ))
    }

    /// Sends the request. No answer, or an answer with an error status, is not an `Err`: the
    /// returned map then has `error`.
    pub fn send(&self, ctx: &dyn Exec, url: &str) -> Result<Value> {
        let (url, mut result) = match (self.test, &self.test_url) {
            (false, _) => (url, json!({})),
            (true, Some(test_url)) => (&**test_url, json!({"test": true})),
            (true, None) => return Ok(json!({})),
        };
        check_url(url)?;
        let response = match curl::send(ctx, self, &with_query(url, &self.params))? {
            Ok(response) => response,
            Err(error) if self.status => return Ok(json!({"status": 0, "error": error})),
            Err(error) => return Ok(json!({"error": error})),
        };
        let body = String::from_utf8_lossy(&response.body).into_owned();
        result["body"] = body.clone().into();
        if !(200..300).contains(&response.status) && self.raise_error != Some(false) {
            result["status"] = response.status.into();
            result["error"] = format!("HTTP {}: {}", response.status, response.reason).into();
            return Ok(result);
        }
        let paths = self.text_out.iter().chain(self.decode_out.iter().filter(|_| self.decode));
        for path in paths.filter(|_| !self.test) {
            write_atomically(path, &response.body, 0o644)?;
        }
        let decoded = if self.decode { self.decoded(&response, &body)? } else { None };
        if self.text || self.decode && decoded.is_none() {
            result["text"] = body.into();
        }
        let parts = [
            ("status", self.status.then(|| response.status.into())),
            ("headers", self.headers.then(|| response.headers.into_iter().collect())),
            ("dict", decoded),
        ];
        for (key, part) in parts {
            if let Some(part) = part {
                result[key] = part;
            }
        }
        Ok(result)
    }

    /// Returns `None` for plain text.
    fn decoded(&self, response: &Response, body: &str) -> Result<Option<Value>> {
        let content_type = response.headers.get("Content-Type").map_or("json", String::as_str);
        let kind = match self.decode_type.filter(|kind| *kind != DecodeType::Auto) {
            Some(kind) => kind,
            None if content_type.contains("xml") => {
                bail!("the answer is XML, which cannot be decoded")
            }
            None if content_type.contains("json") => DecodeType::Json,
            None if content_type.contains("yaml") => DecodeType::Yaml,
            None => DecodeType::Plain,
        };
        Ok(match kind {
            DecodeType::Json => {
                Some(text::parse(body).ok().context("the answer is not valid JSON")?)
            }
            DecodeType::Yaml => {
                Some(yaml::load(body).ok().context("the answer is not valid YAML")?)
            }
            DecodeType::Auto | DecodeType::Plain => None,
        })
    }

    /// Sends the request until `is_done` accepts a result or `seconds` have passed, and returns the
    /// last result.
    pub fn repeat(
        &mut self,
        ctx: &dyn Exec,
        url: &str,
        seconds: f64,
        is_done: &dyn Fn(&Value) -> bool,
    ) -> Result<Value> {
        let duration = |name: &str, seconds| {
            Duration::try_from_secs_f64(seconds)
                .ok()
                .with_context(|| format!("`{name}` must be a number of seconds"))
        };
        let (started, limit) = (Instant::now(), duration("wait_for", seconds)?);
        let interval = self
            .request_interval
            .map_or(Ok(DEFAULT_INTERVAL), |it| duration("request_interval", it))?;
        // A server that accepts the connection and never answers must not outlast the wait by much.
        self.opts.http_request_timeout.get_or_insert(seconds.max(curl::CONNECT_SECONDS));
        loop {
            let result = self.send(ctx, url)?;
            let left = limit.saturating_sub(started.elapsed());
            if is_done(&result) || left.is_zero() || self.test {
                return Ok(result);
            }
            ctx.sleep(interval.min(left))?;
        }
    }

    fn body(&self) -> Result<Option<Vec<u8>>> {
        Ok(match (&self.data_file, &self.data) {
            (Some(path), _) => Some(read(path)?),
            (None, Value::Null) => None,
            (None, Value::Object(fields)) => Some(form(fields).into()),
            (None, other) => Some(python::text(other).into()),
        })
    }

    /// Each is `NAME: VALUE`.
    fn header_lines(&self) -> Result<Vec<String>> {
        let mut lines = Vec::from_iter(
            self.header_dict.iter().map(|(name, value)| format!("{name}: {}", value.trim())),
        );
        lines.extend(self.header_list.0.iter().cloned());
        if let Some(path) = &self.header_file {
            let text = String::from_utf8_lossy(&read(path)?).into_owned();
            lines.extend(text.lines().filter(|line| !line.trim().is_empty()).map(Into::into));
        }
        for line in &lines {
            let name = line.split_once(':').map_or("", |(name, _)| name);
            // curl would read the file that follows an `@`.
            let is_name =
                !name.is_empty() && name.chars().all(|c| c.is_ascii_graphic() && c != '@');
            ensure!(
                is_name && !line.contains(['\r', '\n', '\0']),
                "each header must be one line, with a name and a colon"
            );
        }
        Ok(lines)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn with_query(url: &str, params: &Map) -> String {
    let url = url.split('#').next().unwrap_or(url);
    match params.is_empty() {
        true => url.into(),
        false => format!("{url}{}{}", if url.contains('?') { '&' } else { '?' }, form(params)),
    }
}

/// Encodes fields as `application/x-www-form-urlencoded`.
fn form(fields: &Map) -> String {
    let encode = |text: &str| {
        String::from_iter(text.bytes().map(|byte| match byte {
            b' ' => "+".into(),
            _ if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                char::from(byte).to_string()
            }
            _ => format!("%{byte:02X}"),
        }))
    };
    let pairs = fields
        .iter()
        .map(|(name, value)| format!("{}={}", encode(name), encode(&python::text(value))));
    Vec::from_iter(pairs).join("&")
}
