//! The arguments of the `inotify` beacon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use brine_matchers::Pattern;
use brine_runtime::yaml::{OneOrMany, TypeError, convert_with_path};
use brine_wire::value::Value;
use nix::sys::inotify::AddWatchFlags as Mask;
use serde::Deserialize;

/// The event names that `mask` accepts.
pub(super) const MASK_NAMES: [(&str, Mask); 12] = [
    ("access", Mask::IN_ACCESS),
    ("attrib", Mask::IN_ATTRIB),
    ("close_nowrite", Mask::IN_CLOSE_NOWRITE),
    ("close_write", Mask::IN_CLOSE_WRITE),
    ("create", Mask::IN_CREATE),
    ("delete", Mask::IN_DELETE),
    ("delete_self", Mask::IN_DELETE_SELF),
    ("modify", Mask::IN_MODIFY),
    ("move_self", Mask::IN_MOVE_SELF),
    ("moved_from", Mask::IN_MOVED_FROM),
    ("moved_to", Mask::IN_MOVED_TO),
    ("open", Mask::IN_OPEN),
];

pub(in crate::automation::beacons) struct Files {
    pub(super) roots: Vec<Root>,
    pub(super) coalesce: bool,
}

/// A watched path: one key of `files`, with its options.
pub(super) struct Root {
    pub(super) path: PathBuf,
    pub(super) mask: Mask,
    pub(super) recurse: bool,
    pub(super) auto_add: bool,
    exclude: Vec<Exclusion>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawFiles {
    files: BTreeMap<String, RootOptions>,
    #[serde(default)]
    coalesce: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RootOptions {
    mask: Option<OneOrMany<MaskName>>,
    #[serde(default)]
    recurse: bool,
    #[serde(default)]
    auto_add: bool,
    #[serde(default)]
    exclude: Vec<Exclusion>,
}

impl Files {
    pub(in crate::automation::beacons) fn parse(args: &Value) -> Result<Self, TypeError> {
        let RawFiles { files, coalesce } = convert_with_path(args)?;
        let root =
            |(path, RootOptions { mask, recurse, auto_add, exclude }): (String, RootOptions)| {
                if !path.starts_with('/') || path.contains('\0') {
                    return Err(TypeError::new("expected an absolute path")
                        .under(&path)
                        .under("files"));
                }
                let mask = match mask {
                    Some(OneOrMany(changes)) => changes.iter().map(|change| change.0).collect(),
                    None => Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MODIFY,
                };
                let path = Path::new(&path).components().collect();
                Ok(Root { path, mask, recurse, auto_add, exclude })
            };
        Ok(Self { roots: files.into_iter().map(root).collect::<Result<_, _>>()?, coalesce })
    }
}

impl Root {
    pub(super) fn excludes(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        self.exclude.iter().any(|exclusion| match exclusion {
            Exclusion::Prefix(prefix) => path.starts_with(prefix),
            Exclusion::Pattern(pattern) => pattern.matches(&path).unwrap_or(false),
        })
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct MaskName(Mask);

impl TryFrom<String> for MaskName {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        let known = MASK_NAMES.iter().find(|(name, _)| *name == word);
        known.map(|(_, mask)| Self(*mask)).ok_or_else(|| {
            format!(
                "`{word}` is not supported; use {}",
                MASK_NAMES.map(|(name, _)| name).join(", ")
            )
        })
    }
}

#[derive(Deserialize)]
#[serde(try_from = "RawExclusion")]
enum Exclusion {
    Prefix(String),
    Pattern(Pattern),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a path, a glob, or `REGEX: {regex: true}`")]
enum RawExclusion {
    Plain(String),
    Marked(BTreeMap<String, ExclusionOptions>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExclusionOptions {
    regex: bool,
}

impl TryFrom<RawExclusion> for Exclusion {
    type Error = String;

    fn try_from(raw: RawExclusion) -> Result<Self, String> {
        let (text, ExclusionOptions { regex }) = match raw {
            RawExclusion::Plain(text) => (text, ExclusionOptions { regex: false }),
            RawExclusion::Marked(mut all) => {
                all.pop_first().filter(|_| all.is_empty()).ok_or("expected one regex")?
            }
        };
        Ok(match regex {
            true => Self::Pattern(Pattern::python_regex(&format!(r"[\s\S]*?(?:{text})"))?),
            false if text.contains('*') => Self::Pattern(Pattern::glob(&text)),
            false => Self::Prefix(text),
        })
    }
}
