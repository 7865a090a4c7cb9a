//! The `file.managed` state.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_runtime::yaml::binary;
use brine_sls::data;
use brine_sls::tree::Content;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{
    AbsolutePath, Access, Attributes, Encoding, Mode, PathAt, PathLock, SymlinkMode, Unencodable,
};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::checksum::Checksum;
use super::signature::{Signature, Signing};
use super::source::{self, Fetch, Scheme, Source, Template, Variables};
use super::writer::{BackupMode, CheckCmd, FileWriter, Target};
use super::{access, accumulated, user_or_owner};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Managed {
    name: AbsolutePath,
    source: Option<OneOrMany<Source>>,
    source_hash: Option<String>,
    source_hash_name: Option<String>,
    #[serde(default)]
    signature: Signature,
    #[serde(default)]
    source_hash_sig: Signature,
    signed_by_any: Option<OneOrMany<String>>,
    signed_by_all: Option<OneOrMany<String>>,
    keyring: Option<String>,
    gnupghome: Option<AbsolutePath>,
    sig_backend: Option<String>,
    #[serde(default)]
    skip_verify: bool,
    verify_ssl: Option<bool>,
    #[serde(default)]
    use_etag: bool,
    /// Ignored: downloads are never kept.
    #[serde(rename = "keep_source")]
    _keep_source: Option<bool>,
    contents: Option<Value>,
    contents_pillar: Option<OneOrMany<String>>,
    contents_grains: Option<OneOrMany<String>>,
    contents_newline: Option<bool>,
    contents_delimiter: Option<String>,
    allow_empty: Option<bool>,
    encoding: Option<Encoding>,
    #[serde(default)]
    encoding_errors: Unencodable,
    #[serde(default)]
    template: Template,
    #[serde(default)]
    context: Variables,
    #[serde(default)]
    defaults: Variables,
    user: Option<String>,
    owner: Option<String>,
    group: Option<String>,
    mode: Option<FileMode>,
    attrs: Option<Attributes>,
    #[serde(default)]
    makedirs: bool,
    dir_mode: Option<Mode>,
    replace: Option<bool>,
    create: Option<bool>,
    follow_symlinks: Option<bool>,
    #[serde(default)]
    backup: BackupMode,
    show_changes: Option<bool>,
    show_diff: Option<bool>,
    #[serde(default)]
    new_file_diff: bool,
    check_cmd: Option<OneOrMany<String>>,
    tmp_dir: Option<AbsolutePath>,
    #[serde(default)]
    tmp_ext: String,
    #[serde(default)]
    ignore_ordering: bool,
    #[serde(default)]
    ignore_whitespace: bool,
}

/// An octal mode, or `keep` for the mode of the source.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) enum FileMode {
    Given(Mode),
    Keep,
}

impl TryFrom<String> for FileMode {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        if text.eq_ignore_ascii_case("keep") {
            Ok(Self::Keep)
        } else {
            text.try_into().map(Self::Given)
        }
    }
}

impl FileMode {
    pub(super) fn given(self) -> Option<Mode> {
        if let Self::Given(mode) = self { Some(mode) } else { None }
    }

    /// The mode for the copy of a source. It drops the set-id bits, since the owner may differ.
    pub(super) fn kept(source_mode: u32) -> Mode {
        Mode(source_mode & 0o777)
    }
}

/// The arguments that Salt acts on and Brine lacks.
const UNSUPPORTED: &[&str] = &["beacon", "ignore_comment_characters", "selinux"];

impl State<BlockingContext> for Managed {
    const NAME: &str = "file.managed";
    const HELP: &str = "Atomically sets a file's content, owner and mode. Its template gets any \
        other arguments as variables.";
    const EXTRA: ExtraArguments = ExtraArguments::PassedExcept(UNSUPPORTED);

    fn check(&self) -> Result<()> {
        let sources = self.sources();
        let given = [
            !sources.is_empty(),
            self.contents.is_some(),
            self.contents_pillar.is_some(),
            self.contents_grains.is_some(),
        ];
        ensure!(
            given.into_iter().filter(|given| *given).count() < 2,
            "give only one of `source`, `contents`, `contents_pillar` and `contents_grains`"
        );
        let has_mode = !sources.is_empty() && sources.iter().all(|it| it.scheme != Scheme::Web);
        ensure!(has_mode || !self.keeps_mode(), "`mode: keep` needs a local or salt:// source");
        ensure!(!self.ignore_ordering, "`ignore_ordering` is not supported");
        ensure!(!self.ignore_whitespace, "`ignore_whitespace` is not supported");
        self.check_cmd().programs()?;
        self.fetch(None).check_signing(sources)?;
        // Later sources are validated only if they are fetched.
        let always_fetched = sources.first().filter(|_| self.replace != Some(false));
        self.fetch(None).check(always_fetched.map_or(&[], std::slice::from_ref))
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let inline = self.inline(context)?;
        let link = if self.follow_symlinks == Some(false) {
            SymlinkMode::NoFollow
        } else {
            SymlinkMode::Follow
        };
        let target = Target::new(&self.name, link)?;
        if !target.exists() && self.create == Some(false) {
            return Ok(target.not_created());
        }
        let user = user_or_owner(&self.user, &self.owner);
        let mut access = access(user, &self.group, self.mode.and_then(FileMode::given), context)?;
        let variables = self.template.variables(&self.defaults, &self.context);
        let variables = variables
            .map(|given| with_file_variables(given, &self.name, &access, self.attrs, context));
        let wanted = match (inline, variables) {
            _ if target.exists() && self.replace == Some(false) => None,
            (Some(Inline::Text(text)), None) => Some(self.encoded(text)?),
            (Some(Inline::Text(text)), Some(variables)) => {
                Some(self.encoded(context.render_text("contents", &text, &variables)?)?)
            }
            (Some(Inline::Binary(bytes)), None) => Some(Content::Bytes(bytes.into())),
            (Some(Inline::Binary(_)), Some(_)) => bail!("binary contents cannot be a template"),
            (None, _) if self.sources().is_empty() => None,
            (None, variables) => self.fetch_content(&target, variables, &mut access, context)?,
        };
        let writer = FileWriter {
            access,
            attributes: self.attrs,
            makedirs: self.makedirs,
            dir_mode: self.dir_mode,
            backup: self.backup,
            hides_changes: self.hides_changes(),
            new_file_diff: self.new_file_diff,
            is_copy: !self.sources().is_empty(),
            check: self.check_cmd(),
        };
        // The lock is not held while fetching, since a template may itself change the file.
        let _lock = PathLock::acquire(context.host, &self.name, link)?;
        let now = Target::new(&self.name, link)?;
        let requires_existing = target.exists() && (wanted.is_none() || self.create == Some(false));
        ensure!(
            now.exists() || !requires_existing,
            "{} was removed while the state ran",
            self.name
        );
        let keeps_content = now.exists() && self.replace == Some(false);
        writer.apply(&now, wanted.as_ref().filter(|_| !keeps_content), context)
    }
}

enum Inline {
    Text(String),
    Binary(Vec<u8>),
}

impl Managed {
    fn sources(&self) -> &[Source] {
        match self.source.as_ref().map_or(&[][..], |sources| &sources.0) {
            [only] if only.address.is_empty() => &[],
            sources => sources,
        }
    }

    fn check_cmd(&self) -> CheckCmd<'_> {
        CheckCmd::new(&self.check_cmd, &self.tmp_dir, &self.tmp_ext)
    }

    /// The diff is hidden by default for `contents_pillar`, because any pillar value may be a
    /// secret.
    fn hides_changes(&self) -> bool {
        let choices = [self.show_changes, self.show_diff];
        choices.contains(&Some(false))
            || (self.contents_pillar.is_some() && !choices.contains(&Some(true)))
    }

    fn keeps_mode(&self) -> bool {
        self.mode == Some(FileMode::Keep)
    }

    fn encoded(&self, text: String) -> Result<Content> {
        source::encoded(text, self.encoding.as_ref(), self.encoding_errors)
    }

    fn fetch(&self, variables: Option<Variables>) -> Fetch<'_> {
        Fetch {
            source_hash: self.source_hash.as_deref(),
            source_hash_name: self.source_hash_name.as_deref(),
            skip_verify: self.skip_verify,
            skips_ssl_check: self.verify_ssl == Some(false),
            use_etag: self.use_etag,
            signing: Signing {
                signature: &self.signature,
                source_hash_sig: &self.source_hash_sig,
                signed_by_any: self.signed_by_any.as_ref(),
                signed_by_all: self.signed_by_all.as_ref(),
                keyring: self.keyring.as_deref(),
                gnupghome: self.gnupghome.as_ref(),
                sig_backend: self.sig_backend.as_deref(),
            },
            variables,
            is_fragment: false,
            replaces_link: self.follow_symlinks == Some(false),
        }
    }

    fn fetch_content(
        &self,
        target: &Target<'_>,
        variables: Option<Variables>,
        access: &mut Access,
        context: &Context<'_>,
    ) -> Result<Option<Content>> {
        let is_needed = |checksum: &Checksum| match target.content()? {
            Some(present) => Ok(!checksum.matches(&present)?),
            None => Ok(target.exists() || !context.test),
        };
        let (source, content) =
            self.fetch(variables).first_existing(self.sources(), &self.name, is_needed, context)?;
        if self.keeps_mode() {
            let mode = match source.scheme {
                Scheme::Salt => context.entries_under(&source.address)?.get("").map(|it| it.mode),
                _ => PathAt::existing(&source.local_path()?, SymlinkMode::Follow)?
                    .map(|(_, status)| status.mode.0),
            };
            access.mode = mode.map(FileMode::kept);
        }
        Ok(content)
    }

    /// The value of `contents`, `contents_pillar` or `contents_grains`.
    fn inline(&self, context: &Context<'_>) -> Result<Option<Inline>> {
        let delimiter = self.contents_delimiter.as_deref();
        let value = match (&self.contents, &self.contents_pillar, &self.contents_grains) {
            (Some(value), ..) => value.clone(),
            (_, Some(keys), _) => {
                look_up(&keys.0, "pillar", |key| context.pillar_at(key, delimiter))?
            }
            (.., Some(keys)) => look_up(&keys.0, "grains", |key| {
                Ok(data::find(&context.grains()?, key, delimiter).cloned())
            })?,
            _ => return Ok(None),
        };
        if let Some(bytes) = value.as_str().and_then(binary::bytes_of) {
            return Ok(Some(Inline::Binary(bytes)));
        }
        let parts = match value {
            Value::Null => return Ok(None),
            Value::Array(parts) if parts.is_empty() => bail!("the contents are an empty list"),
            Value::Array(parts) => parts.iter().map(python::text).collect(),
            one => vec![python::text(&one)],
        };
        let lines = parts.iter().flat_map(|part| part.lines());
        let mut text = String::from_iter(lines.flat_map(|line| [line, "\n"]));
        ensure!(
            !text.is_empty() || self.allow_empty != Some(false),
            "the contents are empty, and `allow_empty` is off"
        );
        if self.contents_newline == Some(false) {
            text.truncate(text.trim_end_matches('\n').len());
        }
        Ok(Some(Inline::Text(text)))
    }
}

/// Returns the value of one key, or the values of several as one line each.
fn look_up(
    keys: &[String],
    kind: &str,
    find: impl Fn(&str) -> Result<Option<Value>>,
) -> Result<Value> {
    let find =
        |key: &String| find(key)?.with_context(|| format!("there is no {key} in the {kind}"));
    Ok(match &mut keys.iter().map(find).collect::<Result<Vec<_>>>()?[..] {
        [one] => one.take(),
        many => Vec::from_iter(many.iter().map(python::text)).join("\n").into(),
    })
}

/// Adds the template variables that describe the managed file, and the state's extra arguments.
pub(super) fn with_file_variables(
    mut variables: Variables,
    name: &Path,
    access: &Access,
    attributes: Option<Attributes>,
    context: &Context<'_>,
) -> Variables {
    variables.extend(accumulated::of_file(name, context).map(|all| ("accumulator", all.into())));
    let builtin = [
        ("name", json!(name.to_string_lossy())),
        ("user", json!(access.user.as_ref().map(|user| &user.name))),
        ("group", json!(access.group.as_ref().map(|group| &group.name))),
        ("mode", json!(access.mode.map(|mode| mode.to_string()))),
        ("attrs", json!(attributes.map(|it| it.to_string()))),
    ];
    let extra = context.extra.iter().map(|(key, value)| (key.as_str(), value.clone()));
    for (key, value) in builtin.into_iter().chain(extra) {
        variables.entry(key).or_insert(value);
    }
    variables
}
