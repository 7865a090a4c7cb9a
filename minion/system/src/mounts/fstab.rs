//! The `fstab` file.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::field::{escape, trimmed, unescape};
use super::options::Options;
use super::{Mount, device};
use crate::Exec;
use crate::line_file::{Change, LineFile};

/// A field by which an existing entry is recognised.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MatchOn {
    /// The device if it can be mounted only once, and otherwise the mount point.
    Auto,
    Device,
    Name,
    Fstype,
    Opts,
    Dump,
    PassNum,
}

const ALL_FIELDS: [MatchOn; 6] = [
    MatchOn::Device,
    MatchOn::Name,
    MatchOn::Fstype,
    MatchOn::Opts,
    MatchOn::Dump,
    MatchOn::PassNum,
];

pub struct Entry {
    pub device: String,
    point: String,
    pub fstype: String,
    pub options: Options,
    dump: String,
    pass: String,
    /// The comment at the end of the line, with a space before it.
    comment: String,
}

impl Entry {
    pub fn new(mount: &Mount<'_>, dump: u32, pass: u32) -> Self {
        Self {
            device: mount.device.to_string(),
            point: trimmed(mount.point).into(),
            fstype: if mount.fstype.is_empty() { "auto" } else { mount.fstype }.into(),
            options: mount.options.clone(),
            dump: dump.to_string(),
            pass: pass.to_string(),
            comment: String::new(),
        }
    }

    fn parse(line: &str) -> Option<Self> {
        let starts_word = |at: &usize| *at == 0 || line[..*at].ends_with([' ', '\t']);
        let start = line.match_indices('#').map(|(at, _)| at).find(starts_word);
        let (fields, comment) = line.split_at(start.unwrap_or(line.len()));
        let mut fields = fields.split_ascii_whitespace().map(unescape);
        Some(Self {
            device: fields.next()?,
            point: fields.next()?,
            fstype: fields.next()?,
            options: fields.next().map(Options).unwrap_or_default(),
            dump: fields.next().unwrap_or_else(|| "0".into()),
            pass: fields.next().unwrap_or_else(|| "0".into()),
            comment: start.map(|_| format!(" {comment}")).unwrap_or_default(),
        })
    }

    fn line(&self, comment: &str) -> String {
        let [device, point, fstype, options] =
            [&self.device, &self.point, &self.fstype, &self.options.0].map(|it| escape(it));
        format!("{device}\t\t{point}\t{fstype}\t{options}\t{} {}{comment}", self.dump, self.pass)
    }

    fn matches(&self, other: &Self, fields: &[MatchOn]) -> bool {
        fields.iter().all(|field| match field {
            MatchOn::Auto if self.has_own_device() => self.device == other.device,
            MatchOn::Auto | MatchOn::Name => trimmed(&self.point) == trimmed(&other.point),
            MatchOn::Device => self.device == other.device,
            MatchOn::Fstype => self.fstype == other.fstype,
            MatchOn::Opts => self.sorted_options() == other.sorted_options(),
            MatchOn::Dump => self.dump == other.dump,
            MatchOn::PassNum => self.pass == other.pass,
        })
    }

    /// Whether both are mounted on the same directory at boot.
    fn conflicts_with(&self, other: &Self) -> bool {
        let mounts_at_boot =
            |it: &Self| it.fstype != "swap" && !it.options.list().contains(&"noauto");
        mounts_at_boot(self) && mounts_at_boot(other) && self.matches(other, &[MatchOn::Name])
    }

    fn has_own_device(&self) -> bool {
        let is_shared = ["none", "btrfs"].contains(&self.fstype.as_str()) || self.options.is_bind();
        self.fstype == "swap" || device::is_local(&self.device) && !is_shared
    }

    fn sorted_options(&self) -> Vec<&str> {
        let mut options = self.options.list();
        options.sort_unstable();
        options
    }
}

pub struct Fstab(LineFile);

impl Fstab {
    /// The default is the host's. A missing file has no entries.
    pub fn open(ctx: &dyn Exec, config: Option<&Path>) -> Result<Self> {
        LineFile::open(ctx, config.unwrap_or(Path::new("/etc/fstab"))).map(Self)
    }

    /// Like [`open`](Self::open), but a missing file is an error.
    pub fn open_existing(ctx: &dyn Exec, config: Option<&Path>) -> Result<Self> {
        let fstab = Self::open(ctx, config)?;
        let path = config.unwrap_or(Path::new("/etc/fstab"));
        ensure!(fstab.0.exists(), "{} does not exist", path.display());
        Ok(fstab)
    }

    pub fn save(&self) -> Result<()> {
        self.0.save()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.0.lines.iter().filter_map(|line| Entry::parse(line))
    }

    pub fn at(&self, point: &str) -> Option<Entry> {
        self.entries().filter(|entry| trimmed(&entry.point) == trimmed(point)).last()
    }

    /// The entries by mount point. One that occurs again gets a `_` at its end.
    pub fn describe(&self) -> Map {
        let mut all = Map::new();
        for Entry { device, point, fstype, options, dump, pass, .. } in self.entries() {
            let (mut key, device, opts) = (escape(&point), escape(&device), options.list());
            while all.contains_key(&key) {
                key.push('_');
            }
            let entry = json!({"device": device, "fstype": fstype, "opts": opts, "dump": dump, "pass": pass});
            all.insert(key, entry);
        }
        all
    }

    /// Adds the entry, or unless `keep` is set replaces those that match it.
    pub fn set(&mut self, wanted: &Entry, match_on: &[MatchOn], keep: bool) -> Change {
        // An entry with both the device and the mount point is the one that is meant. The device's
        // other entries are then left alone.
        let both = [MatchOn::Device, MatchOn::Name];
        let has_both = self.entries().any(|it| wanted.matches(&it, &both));
        let is_managed = |entry: &Entry| match match_on {
            [] | [MatchOn::Auto] if has_both => wanted.matches(entry, &both),
            [] | [MatchOn::Auto] => {
                wanted.matches(entry, &[MatchOn::Auto]) || !keep && wanted.conflicts_with(entry)
            }
            given => wanted.matches(entry, given),
        };
        let found = Vec::from_iter(self.entries().filter(&is_managed));
        if !found.is_empty() && (keep || found.iter().all(|it| wanted.matches(it, &ALL_FIELDS))) {
            return Change::None;
        }
        let line = wanted.line(found.first().map_or("", |entry| &entry.comment));
        self.0.set(&|line| Entry::parse(line).is_some_and(|it| is_managed(&it)), line)
    }

    /// Removes the entries of a mount point, or only those with this device. Returns whether there
    /// were any.
    pub fn remove(&mut self, point: &str, device: Option<&str>) -> bool {
        let is_managed = |entry: Entry| {
            trimmed(&entry.point) == trimmed(point) && device.is_none_or(|it| it == entry.device)
        };
        self.0.remove(&|line| Entry::parse(line).is_some_and(is_managed))
    }
}
