//! `cmd.*` for a host that is not this one: the same arguments, and the same returns.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use brine_common::arguments::bind;
use brine_common::config::OneOrMany;
use brine_common::function::Function;
use brine_common::python;
use brine_wire::Call;

use super::{Errors, Invocation, LOCALE, Ran};
use crate::functions::Return;
use crate::functions::cmd::child::Ended;
use crate::functions::cmd::{
    Answer, Retcode, Run, RunAll, RunStdout, SYSTEM_PATH, Shell, Which, answer_of, words,
};

/// Prints where the program `$1` is, in the folders of `PATH` and then in those of `$2`.
const WHICH: &str = r#"set -f; IFS=:; folders=$PATH:$2
for folder in $folders; do
    case $1:$folder in /*) path=$1;; *:/*) path=${folder%/}/$1;; *) continue;; esac
    if [ -f "$path" ] && [ -x "$path" ]; then printf %s "$path"; break; fi
done"#;

/// A call of `cmd.*` whose arguments are good.
pub(crate) struct Remote {
    pub(crate) launch: Launch,
    reading: Reading,
}

/// A process to start. Its paths and names are those of the host where it runs.
#[derive(Default)]
pub(crate) struct Launch {
    pub(crate) program: Program,
    pub(crate) cwd: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) group: Option<String>,
    pub(crate) clean_env: bool,
    pub(crate) env: Vec<(String, String)>,
    pub(crate) prepend_path: Option<String>,
    pub(crate) umask: Option<u32>,
    pub(crate) input: Option<String>,
    pub(crate) merge_errors: bool,
    pub(crate) background: bool,
    pub(crate) timeout: Option<Duration>,
}

pub(crate) enum Program {
    Words(Vec<String>),
    /// Without a `shell`, the user's own reads the line.
    Line {
        shell: Option<String>,
        line: String,
    },
}

pub(crate) struct Exit {
    pub(crate) pid: u32,
    /// `None` if the time ran out.
    pub(crate) status: Option<i32>,
    /// Standard output and standard error.
    pub(crate) output: [Vec<u8>; 2],
}

enum Reading {
    Command { invocation: Box<Invocation>, successes: Vec<i32>, value: Answer },
    Path,
}

impl Remote {
    pub(crate) fn functions<'a>() -> impl Iterator<Item = &'a str> {
        [Retcode::NAME, Run::NAME, RunAll::NAME, RunStdout::NAME, Shell::NAME, Which::NAME]
            .into_iter()
    }

    /// `None` if the function is not one of `cmd.*`.
    pub(crate) fn bind(call: &Call) -> Option<Result<Self, Return>> {
        if call.function == Which::NAME {
            return Some(bound(call, |which| Ok(Self::which(which))));
        }
        let (errors, value) = answer_of(&call.function)?;
        let merge_errors = errors == Errors::WithOutput;
        Some(bound(call, |invocation: Invocation| {
            let (launch, successes) = (invocation.launch(merge_errors)?, invocation.successes()?);
            let invocation = Box::new(invocation);
            Ok(Self { launch, reading: Reading::Command { invocation, successes, value } })
        }))
    }

    pub(crate) fn judge(&self, Exit { pid, status, output }: Exit) -> Return {
        let Reading::Command { invocation, successes, value } = &self.reading else {
            let path = String::from_utf8_lossy(&output[0]);
            return Return::ok((!path.is_empty()).then_some(path));
        };
        let ran = match self.launch.background {
            true => Ran { pid, ..Ran::default() },
            false => invocation.judge(pid, Ended { status, output }, successes),
        };
        Return { retcode: ran.verdict, value: value(ran) }
    }

    fn which(Which { cmd }: Which) -> Self {
        let program = Program::script(WHICH, &[&cmd.to_string_lossy(), SYSTEM_PATH]);
        Self { launch: Launch { program, ..Launch::default() }, reading: Reading::Path }
    }
}

impl Program {
    /// A script for `/bin/sh`, with its `$1`, `$2` and so on.
    pub(crate) fn script(script: &str, arguments: &[&str]) -> Self {
        let words = ["/bin/sh", "-c", script, "sh"].into_iter().chain(arguments.iter().copied());
        Self::Words(words.map(str::to_owned).collect())
    }
}

impl Default for Program {
    fn default() -> Self {
        Self::script(":", &[])
    }
}

impl Invocation {
    fn launch(&self, merge_by_default: bool) -> Result<Launch> {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let path = |path: &Option<PathBuf>| given(&path.as_ref().map(|p| p.display().to_string()));
        let timeout = self.timeout()?;
        ensure!(
            !self.bg || timeout.is_none() && self.stdin.is_none(),
            "`bg` cannot be used with `timeout` or `stdin`"
        );
        let program = if self.python_shell.unwrap_or(true) {
            Program::Line { shell: path(&self.shell), line: self.cmd.clone() }
        } else {
            let words = words::split(&self.cmd)?;
            ensure!(!words.is_empty(), "the command is empty");
            Program::Words(words)
        };
        let locale = LOCALE.split(' ').filter(|_| self.reset_system_locale.unwrap_or(true));
        let mut env: Vec<_> = locale.map(|name| (name.to_owned(), "C".to_owned())).collect();
        for (name, value) in self.env.iter().flat_map(|OneOrMany(maps)| maps).flatten() {
            let value = if value.is_null() { String::new() } else { python::text(value) };
            env.push((name.clone(), value));
        }
        let input = match &self.stdin {
            Some(text) if !self.stdin_raw_newlines => Some(text.replace("\\n", "\n")),
            other => other.clone(),
        };
        Ok(Launch {
            program,
            cwd: path(&self.cwd),
            user: given(&self.runas),
            group: given(&self.group),
            clean_env: self.clean_env,
            env,
            prepend_path: given(&self.prepend_path),
            umask: self.umask()?.map(|mask| mask.bits()),
            input,
            merge_errors: self.redirect_stderr.unwrap_or(merge_by_default),
            background: self.bg,
            timeout,
        })
    }
}

/// Words its failures as a function on the minion does.
fn bound<T: serde::de::DeserializeOwned>(
    call: &Call,
    make: impl FnOnce(T) -> Result<Remote>,
) -> Result<Remote, Return> {
    let arguments = bind(call).map_err(|why| Return::failure(why.to_string()))?;
    make(arguments).map_err(|why| Return::failure(format!("ERROR: {why:#}")))
}
