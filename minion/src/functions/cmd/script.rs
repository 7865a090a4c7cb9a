//! `cmd.script`: a program from the file server, which is on disk for as long as it runs.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_common::arguments::{Keywords, Rest, bind};
use brine_common::tree::Content;
use brine_common::{data, python};
use brine_wire::value::{Map, Value};
use brine_wire::{Argument, Call};
use serde::Deserialize;

use super::invocation::{Errors, Invocation, Ran, user};
use super::{logged, words};
use crate::filesystem::{TemporaryDirectory, pour};
use crate::functions::{Return, Task, Work};

/// A file that only the user who is to run it can read.
pub(crate) struct Script {
    directory: TemporaryDirectory,
    path: PathBuf,
    /// The kernel cannot run it, since it is no binary and has no `#!` line.
    needs_shell: bool,
}

impl Script {
    /// The file keeps the extension of `source`, which some interpreters go by.
    pub(crate) fn new(content: &Content, source: &str, runas: Option<&str>) -> Result<Self> {
        let directory = TemporaryDirectory::new()?;
        let source = Path::new(source.split('?').next().unwrap_or(source));
        let path =
            directory.path().join("script").with_extension(source.extension().unwrap_or_default());
        let mut file = File::create_new(&path).context("cannot write the script")?;
        pour(content, &mut file).context("cannot write the script")?;
        file.set_permissions(Permissions::from_mode(0o500))?;
        if let Some(name) = runas.filter(|name| !name.is_empty()) {
            fchown(&file, Some(user(name)?.uid.as_raw()), None)
                .with_context(|| format!("cannot give the script to {name}"))?;
        }
        // It cannot be run while a child that another thread has just forked holds it open.
        file.lock()?;
        drop(file);
        File::open(&path)?.lock_shared()?;
        fs::set_permissions(directory.path(), Permissions::from_mode(0o711))?;
        let start = content.piece(0)?;
        let needs_shell = !start.starts_with(b"#!") && !start.starts_with(b"\x7fELF");
        Ok(Self { directory, path, needs_shell })
    }

    /// The words of `args`: the members of a list, or a text that is split at spaces outside quotes.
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

    /// `options` are keywords of `cmd.run_all`. No shell reads `arguments`.
    pub(crate) fn run(self, work: &Work, arguments: Vec<String>, options: &Map) -> Result<Ran> {
        self.run_as(work, arguments, Invocation::with_options("", options)?)
    }

    fn run_as(self, work: &Work, arguments: Vec<String>, invocation: Invocation) -> Result<Ran> {
        let invocation = invocation.of_script(&self.path, self.needs_shell, arguments)?;
        let ran = work.wait(logged(invocation, &work.host).run(false, Errors::Apart))?;
        if ran.retcode.is_none() {
            // It runs in the background, and its interpreter may have yet to open it.
            self.directory.leave_to(ran.pid)?;
        }
        Ok(ran)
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

impl Task for RunScript {
    const NAME: &str = "cmd.script";
    const HELP: &str = "Runs a salt:// file with `args`, a list or a text that is split into words \
        and meets no shell. It takes the other arguments of cmd.run_all, and answers as that does.";

    fn run(self, work: &Work) -> Result<Return> {
        let ran = self.execute(work)?;
        Ok(Return { value: ran.report(), retcode: ran.verdict })
    }
}

impl RunScript {
    pub(super) fn execute(self, work: &Work) -> Result<Ran> {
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
        let url = work.url(&source, saltenv)?;
        let content = work.with_files(|files| files.content(&url))?;
        let script = Script::new(&content, &source, runas.as_deref())?;
        script.run_as(work, arguments, invocation)
    }
}
