//! The files that make up the agent for each architecture: a program, and the loader and libraries
//! for a host whose own do not do.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use brine_runtime::locked::Locked;
use brine_sls::tree::Content;
use nix::sys::utsname::uname;

use crate::resources::agent::BUILD_PREFIX;

/// The paths within a build's directory on a host.
pub(super) const PROGRAM: &str = "brine";
pub(super) const LOADER: &str = "lib/ld.so";

/// The running program, even if an upgrade has replaced its file.
const OWN_PROGRAM: &str = "/proc/self/exe";

pub(super) struct Builds {
    /// `ssh_builds`.
    dir: Option<PathBuf>,
    by_machine: Mutex<HashMap<String, Arc<Build>>>,
}

pub(super) struct Build {
    /// The name of its directory on a host, which has the hash of all its files.
    pub(super) name: String,
    /// What `uname -m` prints on a host that it suits.
    pub(super) machine: String,
    /// The program comes first.
    pub(super) files: Vec<Arc<BuildFile>>,
}

pub(super) struct BuildFile {
    pub(super) path: String,
    pub(super) hash: String,
    pub(super) content: Content,
}

impl Builds {
    pub(super) fn new(dir: Option<PathBuf>) -> Self {
        Self { dir, by_machine: Mutex::default() }
    }

    /// The build for a host's `uname -sm`, by default this host's. Blocks.
    pub(super) fn get(&self, platform: Option<&str>) -> Result<Arc<Build>> {
        let own = uname()?.machine().to_string_lossy().into_owned();
        let is_name =
            |it: &&str| it.len() < 32 && it.chars().all(|c| c.is_alphanumeric() || c == '_');
        let machine = match platform {
            Some(platform) => platform
                .strip_prefix("Linux ")
                .filter(is_name)
                .context("the host does not run Linux, so it has only test.ping and cmd.run")?,
            None => own.as_str(),
        };
        let mut by_machine = self.by_machine.locked();
        if let Some(known) = by_machine.get(machine) {
            return Ok(known.clone());
        }
        let dir = self.dir.as_ref().map(|dir| dir.join(machine)).filter(|dir| dir.exists());
        ensure!(
            dir.is_some() || machine == own,
            "the host is {machine} and this minion is {own}; put a build of this release at \
             {machine}/brine-call in the directory that `ssh_builds` names"
        );
        let (program, libraries) = match dir {
            Some(dir) => (dir.join("brine-call"), libraries_in(&dir.join("lib"))?),
            None => (OWN_PROGRAM.into(), own_libraries()?),
        };
        let build = Arc::new(Build::open(machine, &program, &libraries)?);
        by_machine.insert(machine.into(), build.clone());
        Ok(build)
    }

    /// Makes the next use read the build's files again.
    pub(super) fn forget(&self, build: &Build) {
        self.by_machine.locked().remove(&build.machine);
    }
}

impl Build {
    fn open(machine: &str, program: &Path, libraries: &[PathBuf]) -> Result<Self> {
        let mut files = vec![BuildFile::open(PROGRAM.into(), program)?];
        for library in libraries {
            let name = library.file_name().unwrap_or_default().to_string_lossy();
            let is_loader = name.starts_with("ld-") || name.starts_with("ld64.");
            let path = if is_loader { LOADER.into() } else { format!("lib/{name}") };
            files.push(BuildFile::open(path, library)?);
        }
        let hashes = String::from_iter(files.iter().map(|file| file.hash.as_str()));
        let name = format!("{BUILD_PREFIX}{}", &blake3::hash(hashes.as_bytes()).to_hex()[..32]);
        Ok(Self { name, machine: machine.into(), files })
    }
}

impl BuildFile {
    fn open(path: String, source: &Path) -> Result<Arc<Self>> {
        let file =
            File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
        let content = Content::File(file);
        let hash = blake3::Hash::from(content.hash()?.0).to_hex().to_string();
        Ok(Arc::new(Self { path, hash, content }))
    }
}

fn libraries_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).into_iter().flatten().map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Asks the loader, as `ldd` does. A static program prints only its version.
fn own_libraries() -> Result<Vec<PathBuf>> {
    let mut command = Command::new(OWN_PROGRAM);
    command.arg("--version").env_clear().env("LD_TRACE_LOADED_OBJECTS", "1").stdin(Stdio::null());
    let output = command.output().context("cannot list the program's libraries")?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let paths = listing.lines().filter_map(|line| {
        let path = line.rsplit_once(" (")?.0.rsplit(" => ").next()?.trim();
        path.starts_with('/').then(|| PathBuf::from(path))
    });
    Ok(paths.collect())
}
