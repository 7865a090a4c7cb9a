//! apt's lists of repositories. Those of one line an entry are edited, and those of stanzas are read.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use anyhow::{Context, Result, bail, ensure};

use crate::filesystem::write_whole;

pub(crate) const MAIN_LIST: &str = "/etc/apt/sources.list";
const FOLDER: &str = "/etc/apt/sources.list.d";

/// `deb [OPTION=VALUE...] URI SUITE [COMPONENT...]`
#[derive(Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) disabled: bool,
    pub(crate) kind: String,
    pub(crate) options: BTreeMap<String, String>,
    pub(crate) uri: String,
    pub(crate) suite: String,
    pub(crate) components: Vec<String>,
    pub(crate) comment: String,
}

impl Entry {
    pub(crate) fn parse(line: &str) -> Result<Self> {
        let line = line.trim();
        ensure!(!line.contains(|it: char| it.is_control() && it != '\t'), "it must be one line");
        let (disabled, line) = (line.starts_with('#'), line.trim_start_matches(['#', ' ']));
        let (line, comment) = line.split_once('#').unwrap_or((line, ""));
        let (kind, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        ensure!(["deb", "deb-src"].contains(&kind), "it must begin with `deb` or `deb-src`");
        let (options, rest) = match rest.trim_start().strip_prefix('[') {
            Some(rest) => rest.split_once(']').context("its `[` has no `]`")?,
            None => ("", rest),
        };
        let option = |word: &str| {
            let (name, value) = word.split_once('=').context("an option must be NAME=VALUE")?;
            Ok((name.to_owned(), value.to_owned()))
        };
        let options = options.split_whitespace().map(option).collect::<Result<_>>()?;
        let mut words = rest.split_whitespace().map(str::to_owned);
        let (Some(uri), Some(suite)) = (words.next().filter(|it| it.contains(':')), words.next())
        else {
            bail!("it needs a URI and a suite");
        };
        let (kind, comment) = (kind.into(), comment.trim().into());
        Ok(Self { disabled, kind, options, uri, suite, components: words.collect(), comment })
    }

    /// Whether apt would fetch some list for both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let arches = self.options.get("arch").zip(other.options.get("arch"));
        let is_shared = |(own, others): (&String, &String)| {
            own.split(',').any(|it| others.split(',').any(|other| it == other))
        };
        arches.is_none_or(is_shared) && self.shares_a_component(other)
    }

    fn shares_a_component(&self, other: &Self) -> bool {
        (&self.kind, self.uri.trim_end_matches('/'), &self.suite)
            == (&other.kind, other.uri.trim_end_matches('/'), &other.suite)
            && (other.components.is_empty()
                || self.components.iter().any(|it| other.components.contains(it)))
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.overlaps(other) && other.components.iter().all(|it| self.components.contains(it))
    }

    /// Whether it says what `wanted` does. A comment counts only if one is wanted.
    fn satisfies(&self, wanted: &Self) -> bool {
        (self.covers(wanted) && wanted.covers(self))
            && (self.disabled, &self.options) == (wanted.disabled, &wanted.options)
            && (wanted.comment.is_empty() || self.comment == wanted.comment)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.disabled { "# " } else { "" }, self.kind)?;
        if !self.options.is_empty() {
            let options = self.options.iter().map(|(name, value)| format!("{name}={value}"));
            write!(f, " [{}]", Vec::from_iter(options).join(" "))?;
        }
        let mut words = [&self.uri, &self.suite].into_iter().chain(&self.components);
        words.try_for_each(|word| write!(f, " {word}"))?;
        if self.comment.is_empty() { Ok(()) } else { write!(f, " # {}", self.comment) }
    }
}

/// The lines of each file, as they are and as they shall be.
pub(crate) struct Lists {
    found: BTreeMap<PathBuf, Vec<String>>,
    files: BTreeMap<PathBuf, Vec<String>>,
}

impl Lists {
    /// `also` may lie outside apt's folder, and need not exist.
    pub(crate) fn read(also: &Path) -> Result<Self> {
        let paths = [also.into(), MAIN_LIST.into()].into_iter().chain(files_in_folder("list")?);
        let lines = |path: PathBuf| {
            let lines = text_of(&path)?.lines().map(str::to_owned).collect();
            Ok((path, lines))
        };
        let found: BTreeMap<_, _> = paths.map(lines).collect::<Result<_>>()?;
        Ok(Self { files: found.clone(), found })
    }

    /// Changes the entry that overlaps `wanted`, and returns what that was, or adds one to `file`.
    pub(crate) fn put(&mut self, wanted: &Entry, file: &Path) -> Option<Entry> {
        let lines = self.files.iter_mut().flat_map(|(path, lines)| {
            lines.iter_mut().map(move |line| (line, path.as_path() == file))
        });
        let entries = lines.filter_map(|(line, own)| Some((Entry::parse(line).ok()?, line, own)));
        let best = entries
            .filter(|(entry, _, own)| {
                entry.overlaps(wanted) && (*own || !entry.disabled || wanted.disabled)
            })
            .min_by_key(|(entry, _, own)| (entry.disabled, !entry.satisfies(wanted), !own));
        let Some((old, line, _)) = best else {
            self.files.entry(file.into()).or_default().push(wanted.to_string());
            return None;
        };
        if !old.satisfies(wanted) {
            *line = wanted.to_string();
        }
        Some(old)
    }

    /// Has `file` hold `wanted` and no other entry, and returns what that was.
    pub(crate) fn put_alone(&mut self, wanted: &Entry, file: &Path) -> Option<Entry> {
        let lines = self.files.entry(file.into()).or_default();
        let entries = Vec::from_iter(lines.iter().filter_map(|line| Entry::parse(line).ok()));
        let is_other = |line: &String| match Entry::parse(line) {
            Ok(entry) => !entry.disabled && !entry.satisfies(wanted),
            Err(_) => !line.trim().is_empty() && !line.trim().starts_with('#'),
        };
        if lines.iter().any(is_other) || !entries.iter().any(|entry| entry.satisfies(wanted)) {
            *lines = vec![wanted.to_string()];
        }
        entries.into_iter().find(|entry| entry.overlaps(wanted))
    }

    /// Takes the components of `unwanted` from each entry. One that has none left goes.
    pub(crate) fn remove(&mut self, unwanted: &Entry) {
        let is_meant = |entry: &Entry| {
            let wanted_arch = unwanted.options.get("arch");
            entry.overlaps(unwanted)
                && wanted_arch.is_none_or(|arch| entry.options.get("arch") == Some(arch))
        };
        for lines in self.files.values_mut() {
            lines.retain_mut(|line| {
                let Some(mut entry) = Entry::parse(line).ok().filter(is_meant) else { return true };
                entry.components.retain(|it| !unwanted.components.contains(it));
                *line = entry.to_string();
                !entry.components.is_empty() && !unwanted.components.is_empty()
            });
        }
    }

    pub(crate) fn is_changed(&self) -> bool {
        self.files != self.found
    }

    /// A file that has lost its last line is removed.
    pub(crate) fn write(&self) -> Result<()> {
        for (path, lines) in &self.files {
            if self.found.get(path) == Some(lines) {
                continue;
            } else if lines.is_empty() && path != Path::new(MAIN_LIST) {
                fs::remove_file(path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            } else {
                let text = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
                write_whole(path, text.as_bytes(), 0o644)?;
            }
        }
        Ok(())
    }
}

/// An enabled entry of a `.sources` file that overlaps `wanted`, with its key and architectures.
pub(crate) fn find_in_stanzas(wanted: &Entry) -> Result<Option<(PathBuf, Entry)>> {
    for path in files_in_folder("sources")? {
        let text = text_of(&path)?.replace("\n ", " ");
        for stanza in text.split("\n\n") {
            let field = |name: &str| {
                let mut fields = stanza.lines().filter_map(|line| line.split_once(':'));
                let found = fields.find(|(key, _)| key.eq_ignore_ascii_case(name));
                Vec::from_iter(found.unwrap_or_default().1.split_whitespace())
            };
            let has = |name, value: &str| {
                field(name).iter().any(|it| it.trim_end_matches('/') == value.trim_end_matches('/'))
            };
            let components = field("Components").into_iter().map(str::to_owned).collect();
            let options = [("signed-by", "Signed-By"), ("arch", "Architectures")];
            let options = options.map(|(option, name)| (option.to_owned(), field(name).join(",")));
            let options = options.into_iter().filter(|(_, value)| !value.is_empty()).collect();
            let entry = Entry { components, options, ..wanted.clone() };
            if (has("Types", &wanted.kind) && has("URIs", &wanted.uri))
                && (has("Suites", &wanted.suite) && !has("Enabled", "no"))
                && entry.overlaps(wanted)
            {
                return Ok(Some((path, entry)));
            }
        }
    }
    Ok(None)
}

fn files_in_folder(extension: &str) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(FOLDER) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {FOLDER}"))?,
    };
    let paths = entries.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect())
}

fn text_of(path: &Path) -> Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        text => text.with_context(|| format!("cannot read {}", path.display())),
    }
}
