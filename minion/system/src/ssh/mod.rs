//! OpenSSH's key files.
//!
//! Most are in a directory that their user controls. They are reached only through
//! [`filesystem`](crate::filesystem), which follows that user's symlinks only to the user's own
//! files. No program is run on their content, and no error quotes it.

pub mod authorized_keys;
pub mod key;
pub mod known_hosts;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::accounts;
use brine_runtime::process::which;
use brine_sls::tree::Content;
use brine_wire::value::Map;
use nix::unistd::User;

use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::{Access, Mode, PathAt, SymlinkMode, read_all};
use crate::line_file::{LineFile, public_directory};

/// A key file of one user, or of the whole host.
struct KeyFile {
    file: LineFile,
    path: PathBuf,
    user: Option<User>,
}

impl KeyFile {
    /// A relative path is in the user's home directory.
    fn open(ctx: &dyn Exec, user: Option<User>, path: &Path) -> Result<Self> {
        let path = user.as_ref().map_or(path.into(), |user| user.dir.join(path));
        ensure!(path.is_absolute(), "`config` must be an absolute path if there is no `user`");
        Ok(Self { file: LineFile::open(ctx, &path)?, path, user })
    }

    /// A new file belongs to its user. So does a new directory, but only in the user's home:
    /// another may come to hold the files of other users.
    fn save(&self, ctx: &dyn Exec) -> Result<()> {
        let is_new = !self.file.exists() && self.file.is_changed();
        let Some(user) = self.user.as_ref().filter(|_| is_new) else { return self.file.save() };
        let (uid, gid) = (user.uid.to_string(), user.gid.to_string());
        let access = Access::new(Some(&uid), Some(&gid), Some(Mode(0o600)))?;
        let directories = if self.path.starts_with(&user.dir) && user.dir.parent().is_some() {
            ensure!(user.dir.is_dir(), "the home directory {} does not exist", user.dir.display());
            access.with_mode(Some(Mode(0o700)))
        } else {
            public_directory()
        };
        self.file.save_as(&access, &directories)?;
        // Under SELinux, sshd reads only files that have their label.
        if which("restorecon".as_ref()).is_some() {
            let paths = self.path.ancestors().take(2).map(Path::to_string_lossy);
            ctx.run(SystemCommand::new("restorecon").args(paths))?;
        }
        Ok(())
    }
}

/// Expands `%u`, `%U`, `%h` and `%%`, as in sshd's `AuthorizedKeysFile`.
fn expand_tokens(config: &str, user: &User) -> Result<PathBuf> {
    let (mut path, mut rest) = (String::new(), config.chars());
    while let Some(next) = rest.next() {
        if next != '%' {
            path.push(next);
            continue;
        }
        match rest.next() {
            Some('%') => path.push('%'),
            Some('u') => path += &user.name,
            Some('U') => path += &user.uid.to_string(),
            Some('h') => path += &user.dir.to_string_lossy(),
            _ => bail!("in `config`, `%` must be followed by `u`, `U`, `h` or `%`"),
        }
    }
    Ok(path.into())
}

/// The trimmed text of a key file, or `None` if it does not exist.
fn read_key(path: &Path) -> Result<Option<String>> {
    let Some((path_at, _)) = PathAt::existing(path, SymlinkMode::Follow)? else { return Ok(None) };
    let bytes = read_all(&Content::File(path_at.open()?))?;
    Ok(Some(String::from_utf8_lossy(&bytes).trim().into()))
}

/// The host's keys, under names such as `rsa`, `rsa.pub` and `rsa-cert.pub`.
pub fn host_keys(directory: &Path, private: bool, certificates: bool) -> Result<Map> {
    let mut keys = Map::new();
    let entries = fs::read_dir(directory);
    for entry in entries.with_context(|| format!("cannot list {}", directory.display()))? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let parts = name.strip_prefix("ssh_host_").and_then(|name| name.rsplit_once("_key"));
        let Some((kind, suffix)) = parts else { continue };
        if suffix == ".pub" || suffix.is_empty() && private || suffix == "-cert.pub" && certificates
        {
            let text = read_key(&path).ok().flatten().unwrap_or_default();
            keys.insert(format!("{kind}{suffix}"), text.into());
        }
    }
    keys.sort_keys();
    Ok(keys)
}

/// Those of these files that exist, by file name. A relative path is in the user's `.ssh`.
pub fn user_keys(user: &str, files: &[String]) -> Result<Map> {
    let mut keys = Map::new();
    let Some(user) = accounts::user(user)? else { return Ok(keys) };
    for file in files {
        if let Some(text) = read_key(&user.dir.join(".ssh").join(file))? {
            keys.insert(file.rsplit('/').next().unwrap_or_default(), text.into());
        }
    }
    Ok(keys)
}
