//! Builds and locates Brine's seven programs, and runs the clients.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use nix::sys::resource::{Resource, setrlimit};
use serde_json::Value;

use crate::require;

/// The path of one of Brine's programs, built in the same profile as the caller.
pub fn program(name: &str) -> PathBuf {
    static BIN_DIR: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    match BIN_DIR.get_or_init(find_programs) {
        Ok(dir) => dir.join(name),
        Err(why) => panic!("cannot build the programs:\n{why}"),
    }
}

fn find_programs() -> Result<PathBuf, String> {
    if std::env::var_os("BRINE_TEST_NO_BUILD").is_none() {
        build()?;
    }
    let exe = std::env::current_exe().expect("this program has a path");
    let dir = exe.ancestors().skip(1).find(|dir| dir.join("brine-master").is_file());
    Ok(dir.expect("the programs are built beside this one").to_owned())
}

/// Runs `cargo build`, because Cargo does not build one package's binaries for another's tests.
/// `BRINE_TEST_NO_BUILD` turns this off, for tests that run while another build has Cargo's lock.
fn build() -> Result<(), String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--quiet", "--workspace", "--bins"])
        .current_dir(env!("CARGO_MANIFEST_DIR"));
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    // Passing on Cargo's variables for this package would rerun the build scripts that watch them.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    let built = cargo.output().expect("cargo runs");
    if !built.status.success() {
        return Err(String::from_utf8_lossy(&built.stderr).into_owned());
    }
    Ok(())
}

/// The directory where `tests/previous-release` put the last release's programs. Skips the test if
/// they are missing.
pub fn previous_release() -> Option<PathBuf> {
    let directory = program("brine").parent()?.with_file_name("previous-release");
    let is_built = directory.join("commit").exists();
    require!(is_built, "the last release, which tests/previous-release builds from git");
    Some(directory)
}

/// Builds a command that runs `program` with `-c config_dir`.
pub(crate) fn command(program: &Path, config_dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("-c").arg(config_dir).stdin(Stdio::null());
    command
}

/// Limits the heap and stacks of the process and of each of its descendants.
pub(crate) fn cap_memory(command: &mut Command, bytes: u64) {
    #[allow(unsafe_code)]
    // SAFETY: between fork and exec the closure makes one system call, and allocates nothing.
    unsafe {
        command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_DATA, bytes, bytes)?));
    }
}

/// A client's exit status and output.
#[derive(Debug, Clone)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        command.output().expect("the program starts").into()
    }

    /// Asserts that the client succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }

    /// Asserts that the client exited with `code` and printed `text` on stdout or stderr.
    #[track_caller]
    pub fn fails(self, code: i32, text: &str) -> Self {
        let has_text = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(self.code == code && has_text, "expected status {code} and {text:?}: {self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|why| panic!("{why}: {self:#?}"))
    }
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}
