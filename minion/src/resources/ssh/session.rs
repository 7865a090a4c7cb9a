//! One shell on a host, and the one command that it runs.

use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::process::{Child, StderrTail};
use brine_system::command::{Exit, TOO_MUCH_OUTPUT};
use brine_wire::minion::jobs::RETURN_BYTES;
use memchr::{memchr, memmem};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::ChildStdin;
use tokio::time::{sleep, timeout};

use super::admission::OpenError;
use super::script::Script;

/// How long a host has to kill a command, and (below) how often the request is repeated.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const STOP_RESEND_INTERVAL: Duration = Duration::from_millis(100);

/// The message that `ssh` prints when the server refuses another session on the shared connection.
const SESSION_REFUSED: &[u8] = b"Session open refused by peer";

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

struct Stream {
    pipe: Pin<Box<dyn AsyncRead + Send>>,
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
