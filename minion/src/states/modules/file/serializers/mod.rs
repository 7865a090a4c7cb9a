//! The formats of `file.serialize`, laid out as Salt's serializers do it.

mod ini;
mod msgpack;
mod toml;

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::{output, yaml};
use brine_sls::tree::Content;
use brine_system::filesystem::{Encoding, Unencodable};
use brine_wire::value::{Map, Value, json, text};
use serde::Deserialize;

use super::source;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    Yaml,
    Json,
    Toml,
    ConfigParser,
    MsgPack,
}

pub(super) struct Serializer {
    format: Format,
    /// A negative value puts everything on one line.
    indent: i8,
    sort_keys: bool,
    ensure_ascii: bool,
    explicit_start: bool,
    flow_style: bool,
    allow_no_value: bool,
}

impl Serializer {
    /// `options` are the `serializer_opts`.
    pub(super) fn new(format: Format, options: &[Map]) -> Result<Self> {
        let mut this = Self {
            format,
            indent: 2,
            sort_keys: true,
            ensure_ascii: false,
            explicit_start: false,
            flow_style: false,
            allow_no_value: false,
        };
        for (option, value) in options.iter().flatten() {
            match (format, option.as_str(), value) {
                (Format::Json | Format::Yaml, "indent", _)
                    if let Some(indent @ 0..=9) = value.as_i64() =>
                {
                    this.indent = indent as i8
                }
                (Format::Json, "indent", Value::Null) => this.indent = -1,
                (Format::Json, "sort_keys", Value::Bool(on)) => this.sort_keys = *on,
                (Format::Json, "ensure_ascii", Value::Bool(on)) => this.ensure_ascii = *on,
                (Format::Json, "separators", _) if *value == json!([",", ": "]) => {}
                (Format::Yaml, "explicit_start", Value::Bool(on)) => this.explicit_start = *on,
                (Format::Yaml, "default_flow_style", Value::Bool(on)) => this.flow_style = *on,
                // Salt removes the end marker again.
                (Format::Yaml, "explicit_end", Value::Bool(_))
                | (Format::Yaml, "sort_keys" | "allow_unicode", Value::Bool(true)) => {}
                (Format::ConfigParser, "allow_no_value", Value::Bool(on)) => {
                    this.allow_no_value = *on
                }
                _ => bail!("`{option}: {value}` in `serializer_opts` is not supported"),
            }
        }
        Ok(this)
    }

    pub(super) fn ensure_can_read(&self) -> Result<()> {
        ensure!(
            !matches!(self.format, Format::Toml | Format::MsgPack),
            "`merge_if_exists` is not supported for toml and msgpack"
        );
        Ok(())
    }

    /// Fails if writing back what was read from `text` would change a value.
    pub(super) fn ensure_can_rewrite(&self, text: &str) -> Result<()> {
        if self.format != Format::ConfigParser {
            yaml::ensure_no_octal(text)?;
        }
        Ok(())
    }

    pub(super) fn read(&self, text: &str) -> Result<Value> {
        self.ensure_can_read()?;
        Ok(match self.format {
            _ if text.trim().is_empty() => Value::Null,
            Format::Json => text::parse(text)?,
            Format::ConfigParser => ini::read(text, self.allow_no_value)?.into(),
            _ => yaml::load(text)?,
        })
    }

    pub(super) fn write(
        &self,
        dataset: Value,
        encoding: Option<&Encoding>,
        errors: Unencodable,
    ) -> Result<Content> {
        let map = dataset.as_object().context("this format needs the dataset to be a map");
        let text = match self.format {
            Format::Yaml => {
                let (marker, indent) =
                    if self.flow_style { ("--- ", -1) } else { ("---\n", self.indent) };
                let start = if self.explicit_start { marker } else { "" };
                format!("{start}{}", output::yaml_text(&dataset, indent))
            }
            Format::Json => self.json(dataset.clone()),
            Format::Toml => toml::write(map?)?,
            Format::ConfigParser => ini::write(map?, self.allow_no_value)?,
            Format::MsgPack => return Ok(Content::Bytes(msgpack::write(&dataset)?.into())),
        };
        source::encoded(text + "\n", encoding, errors)
    }

    fn json(&self, mut dataset: Value) -> String {
        if self.sort_keys {
            dataset.sort_all_objects();
        }
        let mut text = String::new();
        for c in output::json_text(&dataset, self.indent).chars() {
            if c.is_ascii() || !self.ensure_ascii {
                text.push(c);
            } else {
                c.encode_utf16(&mut [0; 2]).iter().for_each(|it| _ = write!(text, "\\u{it:04x}"));
            }
        }
        text
    }
}
