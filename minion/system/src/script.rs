//! Runs a script from a temporary file.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use brine_runtime::python;
use brine_sls::tree::Content;
use brine_wire::value::Value;

use crate::Exec;
use crate::command::{CommandOutput, Invocation, Stderr, split_words, user};
use crate::filesystem::{TemporaryDirectory, copy_content};

/// A temporary script file, readable only by the user who will run it.
pub struct Script {
    directory: TemporaryDirectory,
    path: PathBuf,
    /// Set if the kernel cannot execute the file: it is not a binary and has no `#!` line.
    needs_shell: bool,
}

impl Script {
    /// Writes the script. The file keeps the extension of `source`, which some interpreters rely
    /// on.
    pub fn new(content: &Content, source: &str, runas: Option<&str>) -> Result<Self> {
        let directory = TemporaryDirectory::new()?;
        let source = Path::new(source.split('?').next().unwrap_or(source));
        let path =
            directory.path().join("script").with_extension(source.extension().unwrap_or_default());
        let mut file = File::create_new(&path).context("cannot write the script")?;
        copy_content(content, &mut file).context("cannot write the script")?;
        file.set_permissions(Permissions::from_mode(0o500))?;
        if let Some(name) = runas.filter(|name| !name.is_empty()) {
            fchown(&file, Some(user(name)?.uid.as_raw()), None)
                .with_context(|| format!("cannot give the script to {name}"))?;
        }
        // Exec fails while a child forked by another thread still has the file open for writing.
        // The lock waits for that.
        file.lock()?;
        drop(file);
        File::open(&path)?.lock_shared()?;
        fs::set_permissions(directory.path(), Permissions::from_mode(0o711))?;
        let start = content.piece(0)?;
        let needs_shell = !start.starts_with(b"#!") && !start.starts_with(b"\x7fELF");
        Ok(Self { directory, path, needs_shell })
    }

    /// Parses `args`: either a list, or a string that is split at spaces outside quotes.
    pub fn arguments(args: &Value) -> Result<Vec<String>> {
        let word = |value: &Value| match value {
            Value::Array(_) | Value::Object(_) => bail!("expected a string, or a list of words"),
            value => Ok(python::text(value)),
        };
        match args {
            Value::Null => Ok(Vec::new()),
            Value::Array(members) => members.iter().map(word).collect(),
            one => word(one).and_then(|text| split_words(&text)),
        }
        .context("argument `args`")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Runs the script with the options of `invocation`. `arguments` are not interpreted by a
    /// shell.
    pub fn run(
        self,
        ctx: &dyn Exec,
        arguments: Vec<String>,
        invocation: Invocation,
    ) -> Result<CommandOutput> {
        let invocation = invocation.for_script(&self.path, self.needs_shell, arguments)?;
        self.run_with(ctx, invocation)
    }

    /// Runs a command that reads the script from its [`path`](Self::path).
    pub fn run_with(self, ctx: &dyn Exec, invocation: Invocation) -> Result<CommandOutput> {
        let result = ctx.cancellation().wait(invocation.run(false, Stderr::Separate))?;
        if result.retcode.is_none() {
            // The script runs in the background, and its interpreter may not have opened the file
            // yet.
            self.directory.hand_over_to(result.pid)?;
        }
        Ok(result)
    }
}
