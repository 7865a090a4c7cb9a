//! Runs a command in another root directory.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_runtime::process::which;

use super::{CommandLine, Invocation};

/// Runs as process 1 of new mount and pid namespaces, so the mounts and any process that the
/// command leaves behind end with it.
const SCRIPT: &str = r#"set -e; mount=$1 chroot=$2 root=$3 user=$4; shift 4
[ ! -d "$root/proc" ] || "$mount" -t proc proc "$root/proc"
for dir in /dev /sys; do [ ! -d "$root$dir" ] || "$mount" --rbind $dir "$root$dir"; done
while [ "$1" != -- ]; do "$mount" --rbind "$1" "$root$1"; shift; done; shift
"$chroot" ${user:+"--userspec=$user"} "$root" "$@"
exit"#;

pub struct Chroot {
    pub root: String,
    /// The host's directories to mount at the same paths inside `root`.
    pub binds: Vec<String>,
}

impl Chroot {
    pub fn check(&self) -> Result<()> {
        ensure!(self.root.starts_with('/'), "`root` must be an absolute path");
        let is_plain =
            |path: &String| path.starts_with('/') && path.split('/').all(|it| it != "..");
        ensure!(self.binds.iter().all(is_plain), "`binds` must be absolute paths without `..`");
        Ok(())
    }
}

impl Invocation {
    /// Makes the command run in a chroot, where `cwd`, `runas` and `group` are looked up too.
    pub fn in_chroot(mut self, chroot: Chroot) -> Result<Self> {
        chroot.check()?;
        let Chroot { root, binds } = chroot;
        ensure!(Path::new(&root).is_dir(), "`root` must be a directory, and {root} is not");
        let path = |program: &str| -> Result<String> {
            let found = which(program.as_ref());
            Ok(found.with_context(|| format!("{program} is not installed"))?.display().to_string())
        };
        let user = match (self.runas.take(), self.group.take()) {
            (user, None) => user.unwrap_or_default(),
            (user, Some(group)) => format!("{}:{group}", user.unwrap_or_default()),
        };
        let has_bash = Path::new(&root).join("bin/bash").is_file();
        let shell = if has_bash { "/bin/bash" } else { "/bin/sh" };
        let unshare = ["--mount", "--pid", "--fork", "--kill-child", "/bin/sh", "-c", SCRIPT, "sh"];
        let mut words = Vec::from(unshare.map(String::from));
        words.extend([path("mount")?, path("chroot")?, root, user]);
        words.extend(binds.into_iter().chain(["--".into()]));
        // chroot(8) always starts in the new root.
        if let Some(cwd) = self.cwd.take().filter(|cwd| !cwd.as_os_str().is_empty()) {
            ensure!(cwd.is_absolute(), "`cwd` must be an absolute path");
            words.extend([shell, "-c", r#"cd "$0" && exec "$@""#].map(String::from));
            words.push(cwd.to_string_lossy().into_owned());
        }
        let CommandLine { text, arguments } = std::mem::take(&mut self.cmd);
        match arguments {
            Some(arguments) => words.extend([text].into_iter().chain(arguments)),
            None => words.extend([shell.into(), "-c".into(), text]),
        }
        Ok(Self { cmd: CommandLine::program(path("unshare")?, words), ..self })
    }
}
