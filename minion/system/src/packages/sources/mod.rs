//! apt's sources. The `.list` files are edited, and stanzas of `.sources` files removed or disabled.

mod edit;
mod entry;
mod list;
mod stanzas;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::url::without_credentials;

use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::{PathAt, PathLock, SymlinkMode, TemporaryDirectory};
use list::{BYTE_ORDER_MARK, List};

pub use entry::RepoEntry;

type Lists = BTreeMap<PathBuf, List>;

/// The source files that apt reads, with any edits that are not yet written.
pub struct AptSources {
    main_list: PathBuf,
    directory: PathBuf,
    /// The configured architectures, native first.
    architectures: Vec<String>,
    original: BTreeMap<PathBuf, Vec<u8>>,
    lists: Lists,
    stanzas: Vec<(PathBuf, RepoEntry)>,
    /// The new content of the `.sources` files that were edited.
    edited_stanzas: BTreeMap<PathBuf, Vec<u8>>,
    _lock: PathLock,
}

/// Whether apt reads a file of this name in `sources.list.d`.
pub fn is_read_by_apt(name: &OsStr) -> bool {
    let is_allowed = |it: &u8| it.is_ascii_alphanumeric() || b"_-:.".contains(it);
    let name = name.as_bytes();
    (!name.starts_with(b".") && name.iter().all(is_allowed))
        && (name.ends_with(b".list") || name.ends_with(b".sources"))
}

impl AptSources {
    /// Reads the sources. They and `others`, which the caller may write, stay locked until the
    /// result is dropped.
    pub fn read(ctx: &dyn Exec, others: &[&Path]) -> Result<Self> {
        let config =
            |words: &[&str]| ctx.output(SystemCommand::new("apt-config").args(words.to_vec()));
        let paths =
            config(&["shell", "A", "Dir::Etc::sourcelist/f", "B", "Dir::Etc::sourceparts/f"])?;
        let [_, main_list, _, directory, _] = Vec::from_iter(paths.split('\''))[..] else {
            bail!("apt-config reports the paths of the sources as {paths:?}");
        };
        let architectures = config(&["dump", "--format", "%v%n", "APT::Architectures"])?;
        let (paths, lock) = lock_files(ctx, main_list.as_ref(), directory.as_ref(), others)?;
        let mut sources = Self {
            main_list: main_list.into(),
            directory: directory.into(),
            architectures: architectures.split_whitespace().map(str::to_owned).collect(),
            original: BTreeMap::new(),
            lists: BTreeMap::new(),
            stanzas: Vec::new(),
            edited_stanzas: BTreeMap::new(),
            _lock: lock,
        };
        for path in paths {
            let bytes =
                fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            if path.extension().is_some_and(|it| it == "sources") {
                let entries = stanzas::entries(&String::from_utf8_lossy(&bytes));
                sources.stanzas.extend(entries.into_iter().map(|entry| (path.clone(), entry)));
            } else {
                sources.lists.insert(path.clone(), List::new(&bytes));
            }
            sources.original.insert(path, bytes);
        }
        Ok(sources)
    }

    /// The path under which apt reads `file`, which need not exist yet.
    pub fn locate(&self, file: &Path) -> Result<PathBuf> {
        let is_same = |one: &Path, other: &Path| {
            one == other || one.canonicalize().is_ok_and(|it| other.canonicalize().ok() == Some(it))
        };
        if let (Some(parent), Some(name)) = (file.parent(), file.file_name())
            && is_same(parent, &self.directory)
        {
            return Ok(self.directory.join(name));
        }
        let linked =
            [&self.main_list].into_iter().chain(self.lists.keys()).find(|it| is_same(file, it));
        linked.cloned().with_context(|| {
            let [file, main_list, directory] =
                [file, &self.main_list, &self.directory].map(Path::display);
            format!("apt does not read {file}; `file` must be {main_list}, or be in {directory}")
        })
    }

    /// Every entry with its file, including those that are commented out.
    pub fn entries(&self) -> impl Iterator<Item = (&PathBuf, RepoEntry)> {
        let lines =
            self.lists.iter().flat_map(|(path, list)| list.entries().map(move |it| (path, it)));
        lines.chain(self.stanzas.iter().map(|(path, it)| (path, it.clone())))
    }

    pub fn is_main_list(&self, path: &Path) -> bool {
        path == self.main_list
    }

    /// The new content of each file that was edited.
    pub fn changes(&self) -> Vec<(&Path, Vec<u8>)> {
        let all = self.lists.iter().map(|(path, list)| (path.as_path(), list.bytes()));
        let all =
            all.chain(self.edited_stanzas.iter().map(|(path, new)| (path.as_path(), new.clone())));
        all.filter(|(path, new)| self.original.get(*path).map_or(&[][..], |old| old) != new)
            .collect()
    }

    /// Validates a copy of the edited files with apt. Returns the remaining error if the edits fix
    /// only some existing errors. Fails if they fix none or break valid sources.
    pub fn check(&self, ctx: &dyn Exec, wanted: &RepoEntry) -> Result<Option<anyhow::Error>> {
        let mut edited = self.original.clone();
        edited.extend(self.changes().into_iter().map(|(path, new)| (path.to_owned(), new)));
        let after = self.apt_errors(ctx, &edited)?;
        if after.is_empty() {
            return Ok(None);
        }
        let mut why = Vec::from_iter(after.iter().cloned());
        let with_bom = edited.iter().filter(|(_, bytes)| bytes.starts_with(BYTE_ORDER_MARK));
        why.extend(with_bom.map(|(path, _)| {
            format!("{} begins with a byte order mark; save it without one.", path.display())
        }));
        if after.iter().any(|error| error.starts_with("Conflicting")) {
            why.push(format!("This URI and suite are in {}.", self.files_with_release(wanted)));
        }
        let (why, before) = (why.join("\n"), self.apt_errors(ctx, &self.original)?);
        ensure!(
            !before.is_empty(),
            "nothing was changed, since apt would refuse its sources:\n{why}"
        );
        ensure!(
            after.len() < before.len(),
            "nothing was changed, and apt refuses its sources:\n{why}"
        );
        Ok(Some(anyhow::anyhow!("apt still refuses its sources:\n{why}")))
    }

    /// Fails if apt would ignore the login of `wanted`. apt uses the login of the first entry for a
    /// URI and suite for all of them.
    pub fn check_login(&self, wanted: &RepoEntry) -> Result<()> {
        if let Some((path, first)) = self.with_release(wanted).first() {
            ensure!(
                wanted.disabled || first.has_login_of(wanted),
                "nothing was changed, since apt would not use this login: an earlier entry in {} has \
                 the same URI and suite without it",
                path.display()
            );
        }
        Ok(())
    }

    /// Returns `wanted` with the `signed-by` and `trusted` options that it inherits from other
    /// entries with its URI and suite.
    pub fn standalone(&self, wanted: &RepoEntry) -> RepoEntry {
        let mut alone = wanted.clone();
        for (_, entry) in self.with_release(wanted) {
            // A key embedded in a stanza cannot be written in a one-line entry.
            let shared = entry.options.into_iter().filter(|(name, value)| {
                ["signed-by", "trusted"].contains(&&**name) && !value.starts_with("-----")
            });
            shared.for_each(|(name, value)| _ = alone.options.entry(name).or_insert(value));
        }
        alone
    }

    /// The enabled entries with the URI and suite of `wanted`, in the order in which apt reads them.
    fn with_release(&self, wanted: &RepoEntry) -> Vec<(&PathBuf, RepoEntry)> {
        let all = self.entries().filter(|(_, it)| !it.disabled && it.shares_a_release(wanted));
        let mut all = Vec::from_iter(all);
        all.sort_by_key(|(file_path, _)| (!self.is_main_list(file_path), *file_path));
        all
    }

    fn files_with_release(&self, wanted: &RepoEntry) -> String {
        let mut paths = Vec::from_iter(
            self.with_release(wanted).into_iter().map(|(file_path, _)| file_path.to_string_lossy()),
        );
        paths.dedup();
        paths.join(", ")
    }

    fn apt_errors(
        &self,
        ctx: &dyn Exec,
        files: &BTreeMap<PathBuf, Vec<u8>>,
    ) -> Result<BTreeSet<String>> {
        let root = TemporaryDirectory::new()?;
        let prefix = root.path().to_string_lossy();
        let copy = |path: &Path| format!("{prefix}{}", path.display());
        for directory in [&self.directory, self.main_list.parent().unwrap_or(Path::new("/"))] {
            fs::create_dir_all(copy(directory)).context("cannot copy apt's sources")?;
        }
        for (path, bytes) in files {
            fs::write(copy(path), bytes).context("cannot copy apt's sources")?;
        }
        // This command takes no lock, and neither fetches nor writes anything.
        let output =
            ctx.run(SystemCommand::new("apt-get").args(["update", "--print-uris"]).args([
                format!("-oDir::Etc::sourcelist={}", copy(&self.main_list)),
                format!("-oDir::Etc::sourceparts={}", copy(&self.directory)),
            ]))?;
        let printed = without_credentials(&output.stderr.replace(&*prefix, ""));
        let errors = printed.lines().filter_map(|line| line.strip_prefix("E: "));
        let errors = errors.filter(|it| *it != "The list of sources could not be read.");
        let errors = BTreeSet::from_iter(errors.map(str::to_owned));
        ensure!(output.succeeded() || !errors.is_empty(), "apt-get failed: {printed}");
        Ok(errors)
    }
}

/// Lists and locks the files that apt reads.
fn lock_files(
    ctx: &dyn Exec,
    main_list: &Path,
    directory: &Path,
    others: &[&Path],
) -> Result<(BTreeSet<PathBuf>, PathLock)> {
    loop {
        let paths = files(main_list, directory)?;
        let all =
            paths.iter().map(PathBuf::as_path).chain([main_list]).chain(others.iter().copied());
        // A path through another user's link is never written, and needs no lock.
        let all =
            Vec::from_iter(all.filter(|path| PathAt::find(path, SymlinkMode::Follow).is_ok()));
        let lock = PathLock::acquire_all(ctx, &all, SymlinkMode::Follow)?;
        if files(main_list, directory)? == paths {
            return Ok((paths, lock));
        }
    }
}

fn files(main_list: &Path, directory: &Path) -> Result<BTreeSet<PathBuf>> {
    let parts = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        parts => parts.and_then(|parts| parts.map(|part| Ok(part?.path())).collect()),
    };
    let mut paths = parts.with_context(|| format!("cannot read {}", directory.display()))?;
    paths.retain(|path| path.file_name().is_some_and(is_read_by_apt));
    Ok(paths.into_iter().chain([main_list.into()]).filter(|path| path.is_file()).collect())
}
