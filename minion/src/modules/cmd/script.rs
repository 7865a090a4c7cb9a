//! `cmd.script`: runs a script from the file server, from a temporary file.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::arguments::{Keywords, Rest, bind};
use brine_runtime::python;
use brine_sls::data;
use brine_sls::tree::Content;
use brine_wire::value::{Map, Value};
use brine_wire::{Argument, Call};
use serde::Deserialize;

use super::invocation::{CommandOutput, Invocation, Stderr, user};
use super::{with_log_policy, words};
use crate::filesystem::{TemporaryDirectory, copy_content};
use crate::modules::{BlockingContext, BlockingFunction, Return};

/// A temporary script file, readable only by the user who will run it.
pub(crate) struct Script {
    directory: TemporaryDirectory,
    path: PathBuf,
    /// Set if the kernel cannot execute the file: it is not a binary and has no `#!` line.
    needs_shell: bool,
}

impl Script {
    /// Writes the script. The file keeps the extension of `source`, which some interpreters rely
    /// on.
    pub(crate) fn new(content: &Content, source: &str, runas: Option<&str>) -> Result<Self> {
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
    pub(crate) fn arguments(args: &Value) -> Result<Vec<String>> {
        let word = |value: &Value| match value {
            Value::Array(_) | Value::Object(_) => bail!("expected a text, or a list of words"),
            value => Ok(python::text(value)),
        };
        match args {
            Value::Null => Ok(Vec::new()),
            Value::Array(members) => members.iter().map(word).collect(),
            one => word(one).and_then(|text| words::split(&text)),
        }
        .context("argument `args`")
    }

    /// Runs the script. `options` are keyword arguments of `cmd.run_all`. `arguments` are not
    /// interpreted by a shell.
    pub(crate) fn run(
        self,
        ctx: &BlockingContext,
        arguments: Vec<String>,
        options: &Map,
    ) -> Result<CommandOutput> {
        self.run_as(ctx, arguments, Invocation::with_options("", options)?)
    }

    fn run_as(
        self,
        ctx: &BlockingContext,
        arguments: Vec<String>,
        invocation: Invocation,
    ) -> Result<CommandOutput> {
        let invocation = invocation.for_script(&self.path, self.needs_shell, arguments)?;
        let result =
            ctx.wait(with_log_policy(invocation, &ctx.call_ctx).run(false, Stderr::Separate))?;
        if result.retcode.is_none() {
            // The script runs in the background, and its interpreter may not have opened the file
            // yet.
            self.directory.hand_over_to(result.pid)?;
        }
        Ok(result)
    }
}

#[derive(Deserialize)]
pub(super) struct RunScript {
    source: String,
    args: Rest,
    saltenv: Option<String>,
    runas: Option<String>,
    kwargs: Keywords,
}

impl BlockingFunction for RunScript {
    const NAME: &str = "cmd.script";
    const HELP: &str = "Runs a salt:// file with `args`, a list or a string that is split into words \
        without a shell. Its other arguments and its return are those of cmd.run_all.";

    fn run(self, ctx: &BlockingContext) -> Result<Return> {
        let result = self.execute(ctx)?;
        Ok(Return { value: result.report(), retcode: result.function_retcode })
    }
}

impl RunScript {
    pub(super) fn execute(self, ctx: &BlockingContext) -> Result<CommandOutput> {
        let Self { source, args: Rest(mut args), saltenv, runas, kwargs: Keywords(mut kwargs) } =
            self;
        args.extend(kwargs.extract_if(.., |(name, _)| name == "args").map(|(_, given)| given));
        ensure!(args.len() <= 1, "give the script's arguments as one text in quotes, or as a list");
        let arguments = Script::arguments(&match args.pop() {
            None => Value::Null,
            Some(Argument { value: value @ (Value::Array(_) | Value::Null), .. }) => value,
            Some(text) => data::text(&text).into(),
        })?;
        kwargs.push(("runas".into(), Value::from(runas.clone()).into()));
        let args = vec![Value::from("").into()];
        let invocation = bind(&Call { function: Self::NAME.into(), args, kwargs })?;
        let url = ctx.url(&source, saltenv)?;
        let content = ctx.with_files(|files| files.content(&url))?;
        let script = Script::new(&content, &source, runas.as_deref())?;
        script.run_as(ctx, arguments, invocation)
    }
}
