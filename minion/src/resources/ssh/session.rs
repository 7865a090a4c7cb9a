//! One shell on a host, and the one command that it runs.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::process::{Child, StderrTail};
use brine_system::command::{Exit, TOO_MUCH_OUTPUT};
use brine_wire::minion::files::PIECE_BYTES;
use brine_wire::minion::jobs::RETURN_BYTES;
use memchr::{memchr, memmem};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::ChildStdin;
use tokio::time::{sleep, timeout};

use super::admission::OpenError;
use super::builds::BuildFile;
use super::script::Script;
use crate::resources::readers::roster::SshHost;

/// How long a host has to kill a command, and (below) how often the request is repeated.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const STOP_RESEND_INTERVAL: Duration = Duration::from_millis(100);

/// The message that `ssh` prints when the server refuses another session on the shared connection.
const SESSION_REFUSED: &[u8] = b"Session open refused by peer";

pub(super) fn timeout_message(host: &SshHost) -> String {
    let seconds = host.timeout.as_secs_f64();
    format!("the host did not answer in {seconds} s; `timeout` in the roster raises that limit")
}

/// A remote shell. Dropping it while its command runs kills the command's process group on the
/// host.
pub(super) struct Session {
    /// `None` once there is nothing to stop.
    client: Option<Client>,
    streams: [Stream; 2],
}

struct Client {
    process: Child,
    stdin: ChildStdin,
}

pub(super) type Pipe = Pin<Box<dyn AsyncRead + Send>>;

/// A session in which the shell has become another program. Dropping it ends the session.
pub(super) struct Pipes {
    pub(super) process: Child,
    pub(super) stdin: ChildStdin,
    pub(super) stdout: Pipe,
}

struct Stream {
    pipe: Pipe,
    bytes: Vec<u8>,
    /// No marker starts before this offset. After a marker line is read, it is where that marker
    /// was.
    searched: usize,
}

impl Session {
    /// Sends the preamble and waits for the shell to be ready. `ssh` must run the host's `/bin/sh`,
    /// with all three streams piped.
    pub(super) async fn open(mut ssh: Child, script: &Script) -> Result<Self, OpenError> {
        let mut stdin = ssh.stdin.take().expect("it is piped");
        let mut output = Stream::new(ssh.stdout.take().expect("it is piped"));
        let mut errors = Stream::new(ssh.stderr.take().expect("it is piped"));
        let _ = stdin.write_all(script.preamble.as_bytes()).await;
        let ready = tokio::try_join!(
            output.read_marker_line(&script.marker),
            errors.read_marker_line(&script.marker)
        )?;
        if !matches!(ready, (Some(_), Some(_))) {
            return Err(match memmem::find(&errors.bytes, SESSION_REFUSED) {
                Some(_) => OpenError::Sessions,
                None => anyhow!(errors.error_with_tail("the host did not start a shell")).into(),
            });
        }
        errors.drop_before_marker();
        Ok(Self { client: Some(Client { process: ssh, stdin }), streams: [output, errors] })
    }

    pub(super) async fn run(mut self, script: &Script, limit: Option<Duration>) -> Result<Exit> {
        let mut pid = 0;
        let status = tokio::select! {
            status = self.execute(script, &mut pid) => Some(status?),
            () = sleep(limit.unwrap_or_default()), if limit.is_some() => None,
        };
        if let Some(client) = self.client.take().filter(|_| status.is_none()) {
            ensure!(client.stop().await, "the command timed out, and may still be running");
        }
        Ok(Exit {
            pid,
            status,
            output: self.streams.each_mut().map(|it| std::mem::take(&mut it.bytes)),
        })
    }

    /// Sends the body of a [streaming](Script::streaming) script, and returns its first report.
    pub(super) async fn begin(&mut self, script: &Script, host: &SshHost) -> Result<String> {
        let client = self.client.as_mut().expect("nothing has run");
        let _ = write_steadily(&mut client.stdin, script.body.as_bytes(), host.timeout).await;
        self.report(script, host).await
    }

    /// Sends a file to a script that has begun, and that then reports how many bytes it has stored.
    pub(super) async fn upload(
        mut self,
        file: &Arc<BuildFile>,
        script: &Script,
        host: &SshHost,
    ) -> Result<()> {
        let Client { process: _process, mut stdin } = self.client.take().expect("it has begun");
        let size = file.content.size()?;
        for offset in (0..size).step_by(PIECE_BYTES) {
            let file = file.clone();
            let piece = blocking(move || file.content.piece(offset)).await?;
            if write_steadily(&mut stdin, &piece, host.timeout).await.is_err() {
                break;
            }
        }
        drop(stdin);
        if self.report(script, host).await?.trim().parse() == Ok(size) {
            return Ok(());
        }
        Err(self.failure("the host stored only a part of it", script).await)
    }

    /// Hands the streams of a script that has begun to the program that it runs. The second is
    /// standard error.
    pub(super) fn into_pipes(mut self) -> (Pipes, Pipe) {
        let Client { process, stdin } = self.client.take().expect("it has begun");
        let take = |stream: &mut Stream| -> Pipe {
            std::mem::replace(&mut stream.pipe, Box::pin(tokio::io::empty()))
        };
        let [stdout, stderr] = self.streams.each_mut().map(take);
        (Pipes { process, stdin, stdout }, stderr)
    }

    async fn report(&mut self, script: &Script, host: &SshHost) -> Result<String> {
        let line = timeout(host.timeout, self.streams[0].read_marker_line(&script.marker)).await;
        match line.map_err(|_| anyhow!(timeout_message(host)))?? {
            Some(report) => Ok(report),
            None => Err(self.failure("the session ended", script).await),
        }
    }

    async fn failure(&mut self, what: &str, script: &Script) -> anyhow::Error {
        let errors = &mut self.streams[1];
        let _ = timeout(STOP_RESEND_INTERVAL, errors.read_marker_line(&script.marker)).await;
        anyhow!(errors.error_with_tail(what))
    }

    async fn execute(&mut self, script: &Script, pid: &mut u32) -> Result<i32> {
        let ([output, errors], marker) = (&mut self.streams, &script.marker);
        let client = self.client.as_mut().expect("nothing has run");
        let _ = client.stdin.write_all(script.body.as_bytes()).await;
        let read_stdout = async {
            let Some(start) = output.read_marker_line(marker).await? else { return Ok(None) };
            *pid = start.parse().map_err(|_| anyhow!(start))?;
            output.drop_before_marker();
            output.read_marker_line(marker).await
        };
        let (Some(status), Some(_)) =
            tokio::try_join!(read_stdout, errors.read_marker_line(marker))?
        else {
            bail!(
                errors.error_with_tail("the session ended before the command, which may have run")
            );
        };
        output.drop_after_marker();
        errors.drop_after_marker();
        status.parse().context("the host gave no exit status")
    }
}

/// Writes all the bytes, unless the host stops reading for `limit`.
pub(super) async fn write_steadily(
    stdin: &mut ChildStdin,
    bytes: &[u8],
    limit: Duration,
) -> Result<()> {
    for block in bytes.chunks(16 << 10) {
        let written = timeout(limit, stdin.write_all(block)).await;
        written.ok().context("the host has stopped reading")?.context("the session ended")?;
    }
    Ok(())
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(client) = self.client.take() {
            tokio::spawn(client.stop());
        }
    }
}

impl Client {
    /// Asks the host to kill the command, and returns whether the session ended. The newline is
    /// resent because a shell that is still reading its script may consume it.
    async fn stop(mut self) -> bool {
        let resend = async {
            while self.stdin.write_all(b"\n").await.is_ok() {
                sleep(STOP_RESEND_INTERVAL).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = resend => false,
            ended = timeout(STOP_TIMEOUT, self.process.wait()) => ended.is_ok(),
        }
    }
}

impl Stream {
    fn new(pipe: impl AsyncRead + Send + 'static) -> Self {
        Self { pipe: Box::pin(pipe), bytes: Vec::new(), searched: 0 }
    }

    /// Reads up to the next marker line, removes it from the buffer, and returns the text after the
    /// marker. `None` if the stream ends first.
    async fn read_marker_line(&mut self, marker: &[u8]) -> Result<Option<String>> {
        loop {
            match memmem::find(&self.bytes[self.searched..], marker) {
                None => self.searched = self.bytes.len().saturating_sub(marker.len()),
                Some(skipped) => {
                    self.searched += skipped;
                    let line = &self.bytes[self.searched + marker.len()..];
                    if let Some(length) = memchr(b'\n', line) {
                        let report = String::from_utf8_lossy(&line[..length]).into_owned();
                        self.bytes.drain(self.searched..=self.searched + marker.len() + length);
                        return Ok(Some(report));
                    }
                }
            }
            ensure!(self.bytes.len() <= RETURN_BYTES, TOO_MUCH_OUTPUT);
            self.bytes.reserve(16 << 10);
            if self.pipe.read_buf(&mut self.bytes).await.context("cannot read from ssh")? == 0 {
                return Ok(None);
            }
        }
    }

    fn drop_before_marker(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.searched));
    }

    fn drop_after_marker(&mut self) {
        self.bytes.truncate(self.searched);
    }

    fn error_with_tail(&self, what: &str) -> String {
        let mut tail = StderrTail::default();
        tail.push(&self.bytes);
        tail.append_to(what.into())
    }
}
