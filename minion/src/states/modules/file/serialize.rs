//! The `file.serialize` state.

use std::fmt::Write;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::{output, yaml};
use brine_sls::data;
use brine_states::{Outcome, State};
use brine_system::filesystem::{AbsolutePath, Mode, PathLock, SymlinkMode, read_all};
use brine_wire::value::{Map, Value, text};
use serde::Deserialize;

use super::managed::Utf8;
use super::writer::{BackupMode, CheckCmd, FileWriter, Target};
use super::{access, source};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Serialize {
    name: AbsolutePath,
    dataset: Option<Value>,
    dataset_pillar: Option<String>,
    serializer: Option<Format>,
    formatter: Option<Format>,
    serializer_opts: Option<OneOrMany<Map>>,
    #[serde(rename = "encoding")]
    _encoding: Option<Utf8>,
    #[serde(default)]
    merge_if_exists: bool,
    create: Option<bool>,
    show_changes: Option<bool>,
    #[serde(default)]
    backup: BackupMode,
    #[serde(default)]
    makedirs: bool,
    mode: Option<Mode>,
    user: Option<String>,
    group: Option<String>,
    #[serde(default)]
    tmp_ext: String,
    tmp_dir: Option<AbsolutePath>,
    check_cmd: Option<OneOrMany<String>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Yaml,
    Json,
}

struct Style {
    format: Format,
    /// A negative value puts everything on one line.
    indent: i8,
    sort_keys: bool,
    ensure_ascii: bool,
    explicit_start: bool,
}

impl State<BlockingContext> for Serialize {
    const NAME: &str = "file.serialize";
    const HELP: &str = "Writes data to a file as YAML or JSON.";

    fn check(&self) -> Result<()> {
        let has_one = self.dataset.is_some() != self.dataset_pillar.is_some();
        ensure!(has_one, "give one of `dataset` and `dataset_pillar`");
        CheckCmd::new(&self.check_cmd, &self.tmp_dir, &self.tmp_ext).programs()?;
        self.style().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::Follow)?;
        let (style, target) = (self.style()?, Target::new(&self.name, SymlinkMode::Follow)?);
        if !target.exists() && self.create == Some(false) {
            return Ok(target.not_created());
        }
        let mut dataset = match &self.dataset_pillar {
            Some(key) => context
                .pillar_at(key, None)?
                .with_context(|| format!("there is no {key} in the pillar"))?,
            None => self.dataset.clone().unwrap_or_default(),
        };
        let mut is_unchanged = false;
        if self.merge_if_exists
            && let Some(content) = target.content()?
        {
            let (bytes, merge_error) =
                (read_all(&content)?, || format!("cannot merge with {}", self.name));
            let old = style.read(&bytes).with_context(merge_error)?;
            let given = std::mem::replace(&mut dataset, old.clone());
            data::merge(&mut dataset, given);
            is_unchanged = dataset == old;
            if !is_unchanged {
                yaml::ensure_no_octal(&String::from_utf8_lossy(&bytes))
                    .with_context(merge_error)?;
            }
        }
        let wanted = (!is_unchanged).then(|| source::bytes(style.write(dataset)));
        let writer = FileWriter {
            access: access(&self.user, &self.group, self.mode, context)?,
            makedirs: self.makedirs,
            backup: self.backup,
            hides_changes: self.show_changes == Some(false),
            check: CheckCmd::new(&self.check_cmd, &self.tmp_dir, &self.tmp_ext),
            ..FileWriter::default()
        };
        writer.apply(&target, wanted.as_ref(), context)
    }
}

impl Serialize {
    fn style(&self) -> Result<Style> {
        ensure!(
            self.serializer.and(self.formatter).is_none(),
            "give only one of `serializer` and `formatter`"
        );
        let format = self.serializer.or(self.formatter).unwrap_or(Format::Yaml);
        let mut style = Style {
            format,
            indent: 2,
            sort_keys: true,
            ensure_ascii: false,
            explicit_start: false,
        };
        for (option, value) in self.serializer_opts.iter().flat_map(|maps| &maps.0).flatten() {
            match (format, option.as_str(), value) {
                (_, "indent", _) if let Some(indent @ 0..=9) = value.as_i64() => {
                    style.indent = indent as i8
                }
                (Format::Json, "indent", Value::Null) => style.indent = -1,
                (Format::Json, "sort_keys", Value::Bool(on)) => style.sort_keys = *on,
                (Format::Json, "ensure_ascii", Value::Bool(on)) => style.ensure_ascii = *on,
                (Format::Yaml, "explicit_start", Value::Bool(on)) => style.explicit_start = *on,
                (Format::Yaml, "default_flow_style", Value::Bool(false))
                | (Format::Yaml, "sort_keys" | "allow_unicode", Value::Bool(true)) => {}
                _ => bail!("`{option}: {value}` in `serializer_opts` is not supported"),
            }
        }
        Ok(style)
    }
}

impl Style {
    fn read(&self, bytes: &[u8]) -> Result<Value> {
        let text = str::from_utf8(bytes)?;
        Ok(match self.format {
            _ if text.trim().is_empty() => Value::Null,
            Format::Yaml => yaml::load(text)?,
            Format::Json => text::parse(text)?,
        })
    }

    fn write(&self, mut dataset: Value) -> String {
        if self.format == Format::Yaml {
            let start = if self.explicit_start { "---\n" } else { "" };
            return format!("{start}{}\n", output::yaml_text(&dataset, self.indent));
        }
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
        text + "\n"
    }
}
