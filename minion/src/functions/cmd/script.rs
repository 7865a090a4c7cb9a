//! `cmd.script`: a program from the file server, which is on disk for as long as it runs.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, fchown};

use anyhow::{Context, Result, ensure};
use brine_common::arguments::{Keywords, Rest};
use brine_common::data::text;
use brine_common::tree::Content;
use brine_wire::{Argument, Call};
use serde::Deserialize;
use tempfile::TempPath;

use super::invocation::user;
use crate::functions::{Return, Task, Work};

/// A file that only the user who is to run it can read.
pub(crate) struct Script(TempPath);

impl Script {
    pub(crate) fn new(content: &Content, runas: Option<&str>) -> Result<Self> {
        let (mut file, path) =
            tempfile::Builder::new().prefix("brine-script-").tempfile()?.into_parts();
        for offset in (0..content.size()?).step_by(brine_wire::files::PIECE_BYTES) {
            file.write_all(&content.piece(offset)?).context("cannot write the script")?;
        }
        file.set_permissions(Permissions::from_mode(0o500))?;
        if let Some(name) = runas.filter(|name| !name.is_empty()) {
            fchown(&file, Some(user(name)?.uid.as_raw()), None)
                .with_context(|| format!("cannot give the script to {name}"))?;
        }
        // It cannot be run while a child that another thread has just forked holds it open.
        file.lock()?;
        drop(file);
        File::open(&path)?.lock_shared()?;
        Ok(Self(path))
    }

    /// `arguments` are read by the shell.
    pub(crate) fn command_line(&self, arguments: &str) -> String {
        format!("'{}' {arguments}", self.0.to_string_lossy().replace('\'', r"'\''"))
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
    const HELP: &str = "Runs a salt:// file with the arguments in the text `args`. It takes the \
        other arguments of cmd.run_all, and answers as that does.";

    fn run(self, work: &Work) -> Result<Return> {
        let Self { source, args: Rest(mut args), saltenv, runas, kwargs: Keywords(mut kwargs) } =
            self;
        args.extend(kwargs.extract_if(.., |(name, _)| name == "args").map(|(_, given)| given));
        ensure!(args.len() <= 1, "give the script's arguments as one text, in quotes");
        let url = work.url(&source, saltenv)?;
        let script = Script::new(&work.with_files(|files| files.content(&url))?, runas.as_deref())?;
        let line = script.command_line(&args.first().map(text).unwrap_or_default());
        kwargs.push(("runas".into(), Argument::from(brine_wire::value::Value::from(runas))));
        let args = vec![brine_wire::value::Value::from(line).into()];
        work.call(&Call { function: "cmd.run_all".into(), args, kwargs })
    }
}
