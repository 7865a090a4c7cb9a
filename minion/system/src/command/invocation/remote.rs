//! `cmd.*` on a remote host, with the same arguments and returns as on the minion.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use brine_runtime::arguments::bind;
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Return;
use brine_runtime::process::SYSTEM_PATH;
use brine_runtime::python;
use brine_wire::Call;
use serde::Deserialize;

use super::output::{CommandOutput, ValueFn, return_format};
use super::{Invocation, LOCALE, Stderr};
use crate::command::words;

/// A script that prints the path of the program `$1`, searching `PATH` and then the directories in
/// `$2`.
const WHICH: &str = r#"set -f; IFS=:; dirs=$PATH:$2
for dir in $dirs; do
    case $1:$dir in /*) path=$1;; *:/*) path=${dir%/}/$1;; *) continue;; esac
    if [ -f "$path" ] && [ -x "$path" ]; then printf %s "$path"; break; fi
done"#;

/// A `cmd.*` call with validated arguments.
pub struct RemoteCommand {
    pub spec: ProcessSpec,
    result_kind: ResultKind,
}

/// A process to start. Paths and names refer to the remote host.
#[derive(Default)]
pub struct ProcessSpec {
    pub program: Program,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub group: Option<String>,
    pub clean_env: bool,
    pub env: Vec<(String, String)>,
    pub prepend_path: Option<String>,
    pub umask: Option<u32>,
    pub input: Option<String>,
    pub merge_stderr: bool,
    pub background: bool,
    pub timeout: Option<Duration>,
}

pub enum Program {
    Words(Vec<String>),
    /// A command line. Without `shell`, the user's own shell runs it.
    Line {
        shell: Option<String>,
        line: String,
    },
}

pub struct Exit {
    pub pid: u32,
    /// `None` on timeout.
    pub status: Option<i32>,
    /// Standard output and standard error.
    pub output: [Vec<u8>; 2],
}

/// The arguments of `cmd.which`.
#[derive(Deserialize)]
struct Which {
    cmd: PathBuf,
}

enum ResultKind {
    Command { invocation: Box<Invocation>, success_codes: Vec<i32>, value: ValueFn },
    Path,
}

impl RemoteCommand {
    pub fn functions<'a>() -> impl Iterator<Item = &'a str> {
        ["cmd.retcode", "cmd.run", "cmd.run_all", "cmd.run_stdout", "cmd.shell", "cmd.which"]
            .into_iter()
    }

    /// Binds the call's arguments. Returns `None` if the function is not a supported `cmd.*`
    /// function.
    pub fn bind(call: &Call) -> Option<Result<Self, Return>> {
        if call.function == "cmd.which" {
            return Some(bind_with(call, |which| Ok(Self::which(which))));
        }
        let is_supported = Self::functions().any(|name| name == call.function);
        let (stderr_mode, value) = return_format(&call.function).filter(|_| is_supported)?;
        let merge_stderr = stderr_mode == Stderr::Merged;
        Some(bind_with(call, |invocation: Invocation| {
            let (spec, success_codes) =
                (invocation.to_spec(merge_stderr)?, invocation.success_codes()?);
            let invocation = Box::new(invocation);
            Ok(Self { spec, result_kind: ResultKind::Command { invocation, success_codes, value } })
        }))
    }

    pub fn build_return(&self, Exit { pid, status, output }: Exit) -> Return {
        let ResultKind::Command { invocation, success_codes, value } = &self.result_kind else {
            let path = String::from_utf8_lossy(&output[0]);
            return Return::ok((!path.is_empty()).then_some(path));
        };
        let result = match self.spec.background {
            true => CommandOutput { pid, ..CommandOutput::default() },
            false => invocation.build_output(Exit { pid, status, output }, success_codes),
        };
        Return { retcode: result.function_retcode, value: value(result) }
    }

    fn which(Which { cmd }: Which) -> Self {
        let program = Program::script(WHICH, &[&cmd.to_string_lossy(), SYSTEM_PATH]);
        Self {
            spec: ProcessSpec { program, ..ProcessSpec::default() },
            result_kind: ResultKind::Path,
        }
    }
}

impl Program {
    /// A script for `/bin/sh`, with its `$1`, `$2` and so on.
    pub fn script(script: &str, arguments: &[&str]) -> Self {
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
    fn to_spec(&self, merge_by_default: bool) -> Result<ProcessSpec> {
        let non_empty = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let path =
            |path: &Option<PathBuf>| non_empty(&path.as_ref().map(|p| p.display().to_string()));
        let timeout = self.timeout()?;
        ensure!(
            !self.bg || timeout.is_none() && self.stdin.is_none(),
            "`bg` cannot be used with `timeout` or `stdin`"
        );
        ensure!(
            !self.is_template() && !self.use_vt && !self.raise_err,
            "`template`, `use_vt` and `raise_err` are not supported on a remote host"
        );
        let program = if let Some(arguments) = &self.cmd.arguments {
            Program::Words([&self.cmd.text].into_iter().chain(arguments).cloned().collect())
        } else if self.python_shell.unwrap_or(true) {
            Program::Line { shell: path(&self.shell), line: self.cmd.text.clone() }
        } else {
            let words = words::split(&self.cmd.text)?;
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
        Ok(ProcessSpec {
            program,
            cwd: path(&self.cwd),
            user: non_empty(&self.runas),
            group: non_empty(&self.group),
            clean_env: self.clean_env,
            env,
            prepend_path: non_empty(&self.prepend_path),
            umask: self.umask()?.map(|mask| mask.bits()),
            input,
            merge_stderr: self.redirect_stderr.unwrap_or(merge_by_default),
            background: self.bg,
            timeout,
        })
    }
}

/// Binds the arguments and calls `make`, formatting errors as a local function would.
fn bind_with<T: serde::de::DeserializeOwned>(
    call: &Call,
    make: impl FnOnce(T) -> Result<RemoteCommand>,
) -> Result<RemoteCommand, Return> {
    let arguments = bind(call).map_err(|why| Return::failure(why.to_string()))?;
    make(arguments).map_err(|why| Return::failure(format!("ERROR: {why:#}")))
}
