//! The repositories of dnf, yum and zypper, which are sections of `.repo` files.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use brine_runtime::url::without_credentials;
use brine_wire::value::{Map, Value, json};

use super::repo_file::{RepoFile, read_text};
use super::repo_settings::{LOCATIONS, RepoSettings, boolean};
use super::zypper::import_keys;
use crate::filesystem::{Backup, PathLock, SymlinkMode, TextFile, write_atomically};
use crate::packages::Kind;
use crate::{Exec, check_characters, checked_text};

checked_text!(
    /// The id of a repository, which also names its file.
    RepoId,
    |text| {
        ensure!(
            !text.starts_with(['.', ' ']) && !text.ends_with(' '),
            "{text:?} is not the id of a repository"
        );
        check_characters(text, "the id of a repository", "-._:+() ")
    }
);

pub struct Repo {
    pub id: String,
    pub file: PathBuf,
    options: Vec<(String, String)>,
}

impl Repo {
    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.options.iter().rfind(|it| it.0 == key).map(|it| it.1.as_str())
    }
}

pub struct RpmRepos<'a> {
    ctx: &'a dyn Exec,
    kind: Kind,
    /// A new file goes into the first.
    directories: Vec<PathBuf>,
}

impl<'a> RpmRepos<'a> {
    pub fn new(ctx: &'a dyn Exec, kind: Kind) -> Result<Self> {
        let (settings, default) = match kind {
            Kind::Zypper => ("/etc/zypp/zypp.conf", "/etc/zypp/repos.d"),
            _ => (
                if Path::new("/etc/dnf/dnf.conf").exists() {
                    "/etc/dnf/dnf.conf"
                } else {
                    "/etc/yum.conf"
                },
                "/etc/yum.repos.d /etc/yum/repos.d /etc/distro.repos.d",
            ),
        };
        let configured = RepoFile::new(&read_text(settings.as_ref())?).get("main", "reposdir");
        let list = configured.as_deref().filter(|it| it.contains('/')).unwrap_or(default);
        let directories = list.split([',', ' ', '\n']).filter(|it| !it.is_empty());
        Ok(Self { ctx, kind, directories: directories.map(PathBuf::from).collect() })
    }

    pub fn list(&self) -> Result<Vec<Repo>> {
        let mut repos = Vec::new();
        for directory in &self.directories {
            let paths = match fs::read_dir(directory) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                entries => entries.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()),
            };
            let mut paths: Vec<PathBuf> =
                paths.with_context(|| format!("cannot read {}", directory.display()))?;
            paths.retain(|path| path.extension() == Some("repo".as_ref()) && path.is_file());
            paths.sort();
            for file in paths {
                for section in RepoFile::new(&read_text(&file)?).sections() {
                    let options =
                        section.options.into_iter().map(|it| (it.key, it.value)).collect();
                    repos.push(Repo { id: section.id, file: file.clone(), options });
                }
            }
        }
        Ok(repos)
    }

    /// The return of `pkg.get_repo`.
    pub fn describe(&self, repo: &Repo) -> Map {
        let options = repo.options.iter();
        let mut all = Map::from_iter(options.map(|(key, it)| (key.clone(), self.typed(key, it))));
        if self.kind == Kind::Zypper {
            all.insert("alias", repo.id.as_str().into());
        }
        all
    }

    fn typed(&self, key: &str, text: &str) -> Value {
        match text {
            "0" | "1" if self.kind == Kind::Zypper && key != "priority" => (text == "1").into(),
            _ => text.into(),
        }
    }

    /// Adds a repository, or changes the options that differ. Returns the state's `changes`.
    pub fn configure(&self, id: &RepoId, settings: &RepoSettings, test: bool) -> Result<Map> {
        ensure!(self.kind == Kind::Zypper || &**id != "main", "dnf and yum reserve the id `main`");
        let _lock = self.lock()?;
        let existing = self.list()?.into_iter().find(|repo| repo.id == **id);
        let path =
            existing.map_or_else(|| self.directories[0].join(format!("{id}.repo")), |it| it.file);
        let file = TextFile::open_or_new(self.ctx, &path)?;
        let mut edited = RepoFile::new(file.text());
        let is_new = !edited.has_section(id);
        if is_new {
            edited.add_section(id);
            edited.set(id, "name", Some(id));
        }
        let mut changes = Map::new();
        for (key, new) in &settings.options {
            let old = edited.get(id, key);
            // A repository is enabled unless it says otherwise.
            let effective = old.as_deref().or((key == "enabled" && !is_new).then_some("1"));
            if !is_equivalent(effective, new.as_deref()) {
                edited.set(id, key, new.as_deref());
                let [old, new] = [&old, new].map(|it| it.as_deref().map(|it| self.shown(key, it)));
                changes.insert(key.clone(), json!({"old": old, "new": new}));
            }
        }
        if Vec::from_iter(settings.comments.iter().map(|it| edited.add_comment(id, it)))
            .contains(&true)
        {
            changes.insert("comments", json!({"old": null, "new": settings.comments}));
        }
        if is_new {
            changes = Map::from_iter([("repo", Value::from(&**id))]);
        }
        ensure!(
            changes.is_empty() || LOCATIONS.iter().any(|key| edited.get(id, key).is_some()),
            "the repository {id} needs one of `baseurl`, `mirrorlist` and `metalink`"
        );
        if changes.is_empty() || test {
            return Ok(changes);
        }
        let before = file.exists().then(|| fs::read(&path)).transpose()?;
        // Without a password, the programs also read the repositories for users other than root.
        let has_login = |text: String| without_credentials(&text) != text;
        let has_password =
            ["password", "proxy_password"].iter().any(|key| edited.get(id, key).is_some())
                || LOCATIONS.iter().chain(&["proxy"]).any(|key| {
                    edited.get(id, key).is_some_and(|it| it.contains('@') && has_login(it))
                });
        if before.is_none() {
            fs::create_dir_all(&self.directories[0])
                .context("cannot create the repositories' directory")?;
            let mode = if has_password { 0o600 } else { 0o644 };
            write_atomically(&path, edited.text().as_bytes(), mode)?;
        } else {
            if has_password {
                let mode = fs::metadata(&path)?.permissions().mode() & !0o007;
                fs::set_permissions(&path, fs::Permissions::from_mode(mode))
                    .with_context(|| format!("cannot make {} private", path.display()))?;
            }
            file.save(&edited.text(), &Backup::NONE, false)?;
        }
        // Without the rollback, the next run would find nothing to change and import no key.
        if settings.import_keys
            && is_equivalent(edited.get(id, "enabled").as_deref().or(Some("1")), Some("1"))
            && let Err(error) = import_keys(self.ctx, id)
        {
            match before {
                Some(bytes) => write_atomically(&path, &bytes, 0o644)?,
                None => remove_file(&path)?,
            }
            return Err(
                error.context("the changes were undone, since zypper rejects the repository")
            );
        }
        Ok(changes)
    }

    /// Removes a repository from every file, and a file that is then empty. Returns those files.
    pub fn remove(&self, id: &str, test: bool) -> Result<Vec<PathBuf>> {
        let _lock = self.lock()?;
        let mut paths =
            Vec::from_iter(self.list()?.into_iter().filter(|it| it.id == id).map(|it| it.file));
        paths.dedup();
        for path in paths.iter().filter(|_| !test) {
            let file = TextFile::open_or_new(self.ctx, path)?;
            let mut edited = RepoFile::new(file.text());
            edited.remove_section(id);
            match edited.text() {
                text if text.trim().is_empty() => remove_file(path)?,
                text => drop(file.save(&text, &Backup::NONE, false)?),
            }
        }
        Ok(paths)
    }

    /// Keeps another job from adding the same repository to another file.
    fn lock(&self) -> Result<PathLock> {
        PathLock::acquire(self.ctx, &self.directories[0], SymlinkMode::Follow)
    }

    /// A value as `changes` shows it, without its secrets.
    fn shown(&self, key: &str, text: &str) -> Value {
        match key.contains("password") {
            true => "(password hidden)".into(),
            false => self.typed(key, &without_credentials(text)),
        }
    }
}

fn is_equivalent(one: Option<&str>, other: Option<&str>) -> bool {
    let Some((one, other)) = one.zip(other) else { return one == other };
    let [one_flag, other_flag] = [one, other].map(|it| boolean(&it.into()));
    one.split_whitespace().eq(other.split_whitespace())
        || one_flag.is_some() && one_flag == other_flag
}

fn remove_file(path: &Path) -> Result<()> {
    fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
}
