//! The `file.serialize` state.

use anyhow::{Context as _, Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_sls::data;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{
    AbsolutePath, Encoding, Mode, PathLock, SymlinkMode, Unencodable, read_all,
};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::access;
use super::serializers::{Format, Serializer};
use super::writer::{BackupMode, CheckCmd, FileWriter, Target};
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
    /// None is supported, and without `merge_if_exists` they have no effect.
    deserializer_opts: Option<OneOrMany<Map>>,
    encoding: Option<Encoding>,
    #[serde(default)]
    encoding_errors: Unencodable,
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

impl State<BlockingContext> for Serialize {
    const NAME: &str = "file.serialize";
    const HELP: &str =
        "Writes data to a file as YAML, JSON, TOML, INI (configparser) or MessagePack.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        let has_one = self.dataset.is_some() != self.dataset_pillar.is_some();
        ensure!(has_one, "give one of `dataset` and `dataset_pillar`");
        CheckCmd::new(&self.check_cmd, &self.tmp_dir, &self.tmp_ext).programs()?;
        if self.merge_if_exists {
            ensure!(!self.has_deserializer_opts(), "`deserializer_opts` is not supported");
            self.serializer()?.ensure_can_read()?;
        }
        self.serializer().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let _lock = PathLock::acquire(context.host, &self.name, SymlinkMode::Follow)?;
        let (serializer, target) =
            (self.serializer()?, Target::new(&self.name, SymlinkMode::Follow)?);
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
            let text = match self.encoding.clone() {
                Some(mut encoding) => encoding.decode(&bytes),
                None => String::from_utf8(bytes).context("it is not UTF-8"),
            };
            let text = text.with_context(merge_error)?;
            let old = serializer.read(&text).with_context(merge_error)?;
            let given = std::mem::replace(&mut dataset, old.clone());
            data::merge(&mut dataset, given);
            is_unchanged = dataset == old;
            if !is_unchanged {
                serializer.ensure_can_rewrite(&text).with_context(merge_error)?;
            }
        }
        let wanted = (!is_unchanged)
            .then(|| serializer.write(dataset, self.encoding.as_ref(), self.encoding_errors))
            .transpose()?;
        let writer = FileWriter {
            access: access(&self.user, &self.group, self.mode, context)?,
            makedirs: self.makedirs,
            backup: self.backup,
            hides_changes: self.show_changes == Some(false),
            check: CheckCmd::new(&self.check_cmd, &self.tmp_dir, &self.tmp_ext),
            ..FileWriter::default()
        };
        let mut outcome = writer.apply(&target, wanted.as_ref(), context)?;
        let warning = "The argument `deserializer_opts` has no effect without `merge_if_exists`.";
        outcome.warnings.extend(self.has_deserializer_opts().then(|| warning.into()));
        Ok(outcome)
    }
}

impl Serialize {
    fn has_deserializer_opts(&self) -> bool {
        self.deserializer_opts.iter().flat_map(|maps| &maps.0).any(|map| !map.is_empty())
    }

    fn serializer(&self) -> Result<Serializer> {
        ensure!(
            self.serializer.and(self.formatter).is_none(),
            "give only one of `serializer` and `formatter`"
        );
        let format = self.serializer.or(self.formatter).unwrap_or(Format::Yaml);
        Serializer::new(format, self.serializer_opts.as_ref().map_or(&[], |maps| &maps.0))
    }
}
