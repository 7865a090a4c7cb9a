//! One shell on a host, and the one command that it runs.

use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_wire::jobs::RETURN_BYTES;
use memchr::{memchr, memmem};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin};
use tokio::time::{sleep, timeout};

use super::busy::Busy;
use super::script::Script;
use crate::functions::Exit;
use crate::sources::process::Tail;

/// How long a host is given to kill a command, and how often it is told to.
const STOPPING: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_millis(100);

/// What `ssh` says when the server opens no further session on the shared connection.
const REFUSED: &[u8] = b"Session open refused by peer";

/// Dropped while its command runs, it has the host kill the command's process group.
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
    /// No mark starts before this. After a report, it is where that mark was.
    searched: usize,
}

impl Session {
    /// `ssh` runs the host's `/bin/sh`, and has pipes for all three streams.
    pub(super) async fn open(mut ssh: Child, script: &Script) -> Result<Self> {
        let mut stdin = ssh.stdin.take().expect("it is piped");
        let mut output = Stream::new(ssh.stdout.take().expect("it is piped"));
        let mut errors = Stream::new(ssh.stderr.take().expect("it is piped"));
        let _ = stdin.write_all(script.greeting.as_bytes()).await;
        let ready = tokio::try_join!(output.report(&script.mark), errors.report(&script.mark))?;
        if !matches!(ready, (Some(_), Some(_))) {
            ensure!(memmem::find(&errors.bytes, REFUSED).is_none(), Busy::Sessions);
            bail!(errors.explain("the host did not start a shell"));
        }
        errors.drop_before_mark();
        Ok(Self { client: Some(Client { process: ssh, stdin }), streams: [output, errors] })
    }

    pub(super) async fn run(mut self, script: &Script, limit: Option<Duration>) -> Result<Exit> {
        let mut pid = 0;
        let status = tokio::select! {
            status = self.follow(script, &mut pid) => Some(status?),
            () = sleep(limit.unwrap_or_default()), if limit.is_some() => None,
        };
        if let Some(client) = self.client.take().filter(|_| status.is_none()) {
            ensure!(client.stop().await, "the time ran out, and the command may still be running");
        }
        Ok(Exit {
            pid,
            status,
            output: self.streams.each_mut().map(|it| std::mem::take(&mut it.bytes)),
        })
    }

    async fn follow(&mut self, script: &Script, pid: &mut u32) -> Result<i32> {
        let ([output, errors], mark) = (&mut self.streams, &script.mark);
        let client = self.client.as_mut().expect("nothing has run");
        let _ = client.stdin.write_all(script.body.as_bytes()).await;
        let following = async {
            let Some(start) = output.report(mark).await? else { return Ok(None) };
            *pid = start.parse().map_err(|_| anyhow!(start))?;
            output.drop_before_mark();
            output.report(mark).await
        };
        let (Some(status), Some(_)) = tokio::try_join!(following, errors.report(mark))? else {
            bail!(errors.explain("the session ended before the command, which may have run"));
        };
        output.drop_after_mark();
        errors.drop_after_mark();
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
    /// Whether the session has ended. The line is repeated because a shell that is still reading
    /// its script may swallow it.
    async fn stop(mut self) -> bool {
        let reminding = async {
            while self.stdin.write_all(b"\n").await.is_ok() {
                sleep(REMINDER).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = reminding => false,
            ended = timeout(STOPPING, self.process.wait()) => ended.is_ok(),
        }
    }
}

impl Stream {
    fn new(pipe: impl AsyncRead + Send + 'static) -> Self {
        Self { pipe: Box::pin(pipe), bytes: Vec::new(), searched: 0 }
    }

    /// Reads to the next mark, and takes its line out. `None` if the stream ends first.
    async fn report(&mut self, mark: &[u8]) -> Result<Option<String>> {
        loop {
            match memmem::find(&self.bytes[self.searched..], mark) {
                None => self.searched = self.bytes.len().saturating_sub(mark.len()),
                Some(skipped) => {
                    self.searched += skipped;
                    let line = &self.bytes[self.searched + mark.len()..];
                    if let Some(length) = memchr(b'\n', line) {
                        let report = String::from_utf8_lossy(&line[..length]).into_owned();
                        self.bytes.drain(self.searched..=self.searched + mark.len() + length);
                        return Ok(Some(report));
                    }
                }
            }
            ensure!(
                self.bytes.len() <= RETURN_BYTES,
                "the command was stopped, since its output passed the limit of 64 MiB on a return; \
                 send the output to a file"
            );
            self.bytes.reserve(16 << 10);
            if self.pipe.read_buf(&mut self.bytes).await.context("cannot read from ssh")? == 0 {
                return Ok(None);
            }
        }
    }

    fn drop_before_mark(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.searched));
    }

    fn drop_after_mark(&mut self) {
        self.bytes.truncate(self.searched);
    }

    fn explain(&self, what: &str) -> String {
        let mut tail = Tail::default();
        tail.add(&self.bytes);
        tail.after(what.into())
    }
}
