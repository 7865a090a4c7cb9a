//! Mount options, and whether a mounted file system has them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_runtime::accounts;
use brine_runtime::yaml::OneOrMany;
use serde::Deserialize;

use super::active::ActiveMount;
use super::field::unescape_argument;
use crate::line_file::{has_open_quote, split_unquoted};

/// The options, with or without a value, that the kernel does not list: they are for `mount`, its
/// helpers or the boot, or are secret. The same goes for those that begin with `x-`.
const UNLISTED: &str = "_netdev actimeo auto backup-volfile-servers bg bind comment cred credentials \
    defaults delay_connect direct-io-mode fg group intr loop noauto nobootwait nofail nointr \
    nonempty nouser owner pass pass2 password password2 port rbind reconnect remount retry secret \
    secretfile soft transform_symlinks user users";

/// The defaults, which the kernel shows by not listing their opposites.
const OPPOSITES: [(&str, &str); 8] = [
    ("rw", "ro"),
    ("exec", "noexec"),
    ("suid", "nosuid"),
    ("dev", "nodev"),
    ("async", "sync"),
    ("atime", "noatime"),
    ("diratime", "nodiratime"),
    ("strictatime", "relatime"),
];

/// A list of options, or text that separates them with commas.
#[derive(Clone, Deserialize)]
#[serde(try_from = "OneOrMany<String>")]
pub struct Options(pub(super) String);

impl Default for Options {
    fn default() -> Self {
        Self("defaults".into())
    }
}

impl TryFrom<OneOrMany<String>> for Options {
    type Error = anyhow::Error;

    fn try_from(OneOrMany(options): OneOrMany<String>) -> Result<Self> {
        let text = unescape_argument(&options.join(","))?;
        ensure!(!has_open_quote(&text), "an option is missing a closing quote");
        Ok(if text.is_empty() { Self::default() } else { Self(text) })
    }
}

impl Options {
    pub fn list(&self) -> Vec<&str> {
        split_unquoted(&self.0, |it| it == ',')
    }

    pub fn is_bind(&self) -> bool {
        self.list().iter().any(|option| ["bind", "rbind"].contains(option))
    }

    /// Adds the restrictions of a bind mount's source that these options do not lift. A new bind
    /// mount inherits them, but a remount would clear them.
    pub fn with_restrictions_of(&self, source: &ActiveMount) -> Self {
        let (mut all, theirs) = (self.list(), source.options());
        for (default, restriction) in &OPPOSITES[..4] {
            if theirs.contains(restriction) && !all.contains(default) && !all.contains(restriction)
            {
                all.push(restriction);
            }
        }
        Self(all.join(","))
    }
}

/// Compares options with the kernel's list, in which some are missing or spelled differently.
pub struct Comparison<'a> {
    pub active: &'a ActiveMount,
    /// More options, or names of options, that the kernel does not list.
    pub unlisted: Vec<&'a str>,
    /// More options that the kernel spells differently.
    pub translations: &'a BTreeMap<String, String>,
}

impl Comparison<'_> {
    /// The options that make a remount necessary: those of `wanted` that are not in effect, and
    /// those of `previous` that are in effect and no longer wanted.
    pub fn differences(&self, wanted: &Options, previous: Option<&Options>) -> Vec<String> {
        let wanted = wanted.list();
        let missing = wanted.iter().copied().filter(|it| self.is_in_effect(it) == Some(false));
        let is_dropped = |old: &&str| {
            !wanted.iter().any(|new| name_of(new) == name_of(old))
                && !OPPOSITES.iter().any(|(default, _)| default == old)
                && self.is_in_effect(old) == Some(true)
        };
        let dropped =
            previous.map(Options::list).unwrap_or_default().into_iter().filter(is_dropped);
        let mut all = Vec::from_iter(missing.chain(dropped).map(String::from));
        all.sort();
        all
    }

    /// `None` if the kernel's list does not tell.
    fn is_in_effect(&self, option: &str) -> Option<bool> {
        let option = self.translations.get(option).map_or(option, String::as_str);
        let (name, fstype) = (name_of(option), self.active.fstype.as_str());
        let mut unlisted = UNLISTED.split(' ').chain(self.unlisted.iter().copied());
        if option.is_empty()
            || name.to_lowercase().starts_with("x-")
            || unlisted.any(|it| it == name || it == option)
            // CIFS takes `username=NAME%PASSWORD`.
            || name == "username" && option.contains('%')
            || name == "size" && (fstype == "ramfs" || option.ends_with('%'))
        {
            return None;
        }
        let listed = self.active.options();
        if let Some((_, opposite)) = OPPOSITES.iter().find(|(default, _)| *default == option) {
            return Some(!listed.contains(opposite));
        }
        let wanted = canonical(option);
        // NFS lists the minor version that it has negotiated.
        let is_same = |it: &str| {
            it == wanted || it.starts_with("vers=") && it.split('.').next() == Some(&wanted)
        };
        let is_tmpfs_default = fstype == "tmpfs"
            && ["mode=1777", "uid=0", "gid=0"].contains(&wanted.as_str())
            && !listed.iter().any(|it| name_of(it) == name);
        Some(is_tmpfs_default || listed.iter().any(|it| is_same(&canonical(it))))
    }
}

fn name_of(option: &str) -> &str {
    option.split('=').next().unwrap_or_default()
}

/// One spelling for the options that have several.
fn canonical(option: &str) -> String {
    let respelled = match option.split_once('=').unwrap_or((option, "")) {
        ("tcp" | "udp", _) => Some(format!("proto={option}")),
        ("nfsvers", version) => Some(format!("vers={version}")),
        ("size", size) => bytes(size).map(|bytes| format!("size={bytes}")),
        ("uid", name) => accounts::user(name).ok().flatten().map(|it| format!("uid={}", it.uid)),
        ("gid", name) => accounts::group(name).ok().flatten().map(|it| format!("gid={}", it.gid)),
        (name, mode) if name.ends_with("mode") || name.ends_with("mask") => {
            u32::from_str_radix(mode, 8).ok().map(|mode| format!("{name}={mode:o}"))
        }
        _ => None,
    };
    respelled.unwrap_or_else(|| option.into())
}

fn bytes(size: &str) -> Option<u64> {
    let digits = size.trim_end_matches(char::is_alphabetic);
    let unit = size[digits.len()..].to_lowercase();
    let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}
