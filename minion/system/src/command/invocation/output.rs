//! The result of a command, and the returns that `cmd.*` functions build from it.

use anyhow::{Result, ensure};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::remote::Exit;
use super::{Invocation, LogLevel, Stderr, list_items};

#[derive(Default)]
pub struct CommandOutput {
    pub pid: u32,
    /// `None` for a background command.
    pub retcode: Option<i32>,
    /// The function's retcode: the command's, or 0 with `ignore_retcode` unless it timed out.
    pub function_retcode: i32,
    pub stdout: String,
    pub stderr: String,
    pub timed_out: bool,
}

impl CommandOutput {
    pub fn succeeded(&self) -> bool {
        self.function_retcode == 0
    }

    /// Fails if the command timed out or was killed (by the OOM killer, say), as its status then
    /// means neither true nor false.
    pub fn ensure_finished(&self) -> Result<()> {
        ensure!(!self.timed_out, "the command timed out");
        let status = self.retcode.unwrap_or_default();
        ensure!(status >= 0, "the command was killed by signal {}", -status);
        Ok(())
    }

    /// The return value of `cmd.run_all`.
    pub fn report(&self) -> Value {
        let Self { pid, retcode, stdout, stderr, .. } = self;
        json!({"pid": pid, "retcode": retcode, "stdout": stdout, "stderr": stderr})
    }
}

/// The `output_encoding` argument.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Encoding(&'static encoding_rs::Encoding);

impl TryFrom<String> for Encoding {
    type Error = String;

    /// Python also accepts spellings such as `latin-1` and `euc_jp`.
    fn try_from(name: String) -> Result<Self, String> {
        let spellings = [name.clone(), name.replace('_', "-"), name.replace(['_', '-'], "")];
        let found = spellings.iter().find_map(|it| encoding_rs::Encoding::for_label(it.as_bytes()));
        found.map(Self).ok_or_else(|| format!("the encoding {name:?} is not supported"))
    }
}

impl Invocation {
    fn decode(&self, bytes: &[u8]) -> String {
        let mut text = match self.output_encoding {
            Some(Encoding(encoding)) => encoding.decode_without_bom_handling(bytes).0,
            None => String::from_utf8_lossy(bytes),
        };
        if self.use_vt {
            text = text.replace("\r\n", "\n").into();
        }
        if self.rstrip.unwrap_or(true) { text.trim_end().to_owned() } else { text.into_owned() }
    }

    pub(super) fn build_output(
        &self,
        Exit { pid, status, output }: Exit,
        success_codes: &[i32],
    ) -> CommandOutput {
        let [mut stdout, mut stderr] = output.map(|bytes| self.decode(&bytes));
        let contains_any =
            |needles, text: &str| list_items(needles).iter().any(|needle| text.contains(needle));
        let retcode = match status {
            Some(status) if success_codes.contains(&status) => 0,
            Some(_) if contains_any(&self.success_stdout, &stdout) => 0,
            Some(_) if contains_any(&self.success_stderr, &stderr) => 0,
            Some(status) => status,
            None => {
                let seconds = self.timeout.unwrap_or_default();
                let notice = format!("{} : Timed out after {seconds} seconds\n{stdout}", self.cmd);
                stdout = notice.trim_end().to_owned();
                1
            }
        };
        self.log(retcode, &stdout, &stderr);
        if self.hide_output {
            (stdout, stderr) = Default::default();
        }
        let function_retcode = if self.ignore_retcode && status.is_some() { 0 } else { retcode };
        CommandOutput {
            pid,
            retcode: Some(retcode),
            function_retcode,
            stdout,
            stderr,
            timed_out: status.is_none(),
        }
    }

    fn log(&self, retcode: i32, stdout: &str, stderr: &str) {
        let cmd = &self.cmd.text;
        let line = format_args!("{cmd:?} gave {retcode}; stdout: {stdout:?}; stderr: {stderr:?}");
        match self.output_loglevel.unwrap_or_default() {
            LogLevel::Quiet => {}
            LogLevel::Trace => tracing::trace!("{line}"),
            LogLevel::Debug => tracing::debug!("{line}"),
            LogLevel::Info => tracing::info!("{line}"),
            LogLevel::Warning => tracing::warn!("{line}"),
            LogLevel::Error => tracing::error!("{line}"),
        }
    }
}

/// For a function that runs a command line, returns its default stderr handling and how it builds
/// its return value.
pub fn return_format(function: &str) -> Option<(Stderr, ValueFn)> {
    Some(match function {
        "cmd.run" | "cmd.shell" => (Stderr::Merged, |result| result.stdout.into()),
        "cmd.run_stdout" => (Stderr::Separate, |result| result.stdout.into()),
        "cmd.run_stderr" => (Stderr::Separate, |result| result.stderr.into()),
        "cmd.retcode" => (Stderr::Merged, |result| result.retcode.into()),
        "cmd.run_all" => (Stderr::Separate, |result| result.report()),
        _ => return None,
    })
}

pub type ValueFn = fn(CommandOutput) -> Value;
