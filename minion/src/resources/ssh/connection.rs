//! The shared connection to one host: an OpenSSH control master, which ends by itself when idle.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brine_common::config::{Paths, Secret};
use brine_common::service::blocking;
use brine_common::stored;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::time::timeout;

use super::busy::{self, Logins, Waiting};
use super::script::Script;
use super::session::Session;
use crate::sources::process::{Tail, describe};
use crate::sources::roster::SshHost;

/// Under the ten sessions that `sshd` allows on a connection by default.
const SESSIONS: usize = 8;

/// Each open connection is a process. Beyond this many, a new one closes soon after its use.
const KEPT_CONNECTIONS: usize = 256;

/// How long the standard error of an `ssh` that has failed is read.
const GRACE: Duration = Duration::from_millis(250);

/// `ssh` takes the first value that it meets, so these beat the roster and `ssh_config`.
const FIXED: [&str; 7] = [
    "NoHostAuthenticationForLocalhost=no",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ControlMaster=auto",
    "NumberOfPasswordPrompts=1",
    "ClearAllForwardings=yes",
    "EscapeChar=none",
];

/// These yield to the roster.
const DEFAULTS: [&str; 5] = [
    "StrictHostKeyChecking=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ServerAliveInterval=15",
    "LogLevel=ERROR",
];

/// Answers the prompts of `ssh` from its standard input, so that a secret is in no argument,
/// variable or file. The `ssh` of a jump host has another input, and is told nothing.
const ASKPASS: &str = r#"#!/bin/sh
IFS= read -r mark && [ "$mark" = brine ] && IFS= read -r phrase && IFS= read -r word || exit 1
case $1 in
    'Enter passphrase for '*) secret=$phrase;;
    *[Pp]assword*) secret=$word;;
    *) exit 1;;
esac
[ -n "$secret" ] && printf '%s\n' "$secret"
"#;

/// One for each key that has a passphrase, and for each way of asking for a password.
const PROMPTS: usize = 16;

pub(super) struct Folders {
    sockets: PathBuf,
    locks: PathBuf,
    pub(super) data: PathBuf,
    made: OnceCell<()>,
}

pub(super) struct Connection {
    /// Of its socket.
    name: String,
    pub(super) turns: Semaphore,
    pub(super) is_doubtful: AtomicBool,
    pub(super) waiting: Waiting,
    dialling: Mutex<()>,
}

/// Changes with the way to the host, so that an edited entry gets a new connection.
pub(super) fn name(host: &SshHost) -> String {
    let way = format!("{}\n{}\n{}", host.id, host.address, host.options.join("\n"));
    blake3::hash(way.as_bytes()).to_hex()[..32].to_owned()
}

pub(super) fn silence(host: &SshHost) -> String {
    let seconds = host.timeout.as_secs_f64();
    format!("the host did not answer in {seconds} s; `timeout` in the roster raises that limit")
}

impl Connection {
    pub(super) fn new(name: String, folders: &Folders) -> Self {
        Self {
            waiting: Waiting::new(folders.locks.join(&name)),
            name,
            turns: Semaphore::new(SESSIONS),
            is_doubtful: false.into(),
            dialling: Mutex::new(()),
        }
    }

    /// A shell on the host that waits for the script's body. On an error nothing has run.
    pub(super) async fn open(
        &self,
        folders: &Folders,
        logins: &Logins,
        host: &SshHost,
        script: &Script,
    ) -> Result<Session> {
        folders.make().await?;
        let attempt = async || {
            self.connect(folders, logins, host).await?;
            let mut ssh = self.command(folders);
            // Without the shared connection it must fail, and not make one with other options.
            ssh.args(["-F", "/dev/null", "-T", "-o", "ProxyCommand=false", "-o", "LogLevel=ERROR"]);
            ssh.args(["--", &host.address, "/bin/sh"]).stdout(Stdio::piped());
            anyhow::Ok(Session::open(spawn(ssh)?, script).await)
        };
        let attempts = async {
            match attempt().await? {
                // It was closed for being idle, or had broken unnoticed.
                Err(_) if !self.is_open(folders).await => attempt().await?,
                session => session,
            }
        };
        timeout(host.timeout, attempts).await.map_err(|_| anyhow!(silence(host)))?
    }

    /// The next session gets a new connection. This one closes when its commands have ended.
    pub(super) async fn retire(&self, folders: &Folders, host: &SshHost) {
        let mut ssh = self.command(folders);
        ssh.args(["-F", "/dev/null", "-O", "stop", "--", &host.address]);
        // It fails if another process has done the same.
        let _ = timeout(host.timeout, ssh.output()).await;
    }

    async fn connect(&self, folders: &Folders, logins: &Logins, host: &SshHost) -> Result<()> {
        let _dialling = self.dialling.lock().await;
        if self.is_open(folders).await {
            return Ok(());
        }
        let secrets = [&host.passphrase, &host.password];
        let has_secret = secrets.iter().any(|secret| secret.is_some());
        let own = [
            format!("BatchMode={}", if has_secret { "no" } else { "yes" }),
            format!("ControlPersist={}", if folders.is_crowded().await { 2 } else { 60 }),
        ];
        let options = own.iter().map(String::as_str).chain(FIXED);
        let options = options.chain(host.options.iter().map(String::as_str)).chain(DEFAULTS);
        let mut ssh = self.command(folders);
        ssh.args(options.flat_map(|option| ["-o", option]));
        // `-n` keeps the secrets from being sent on as the input of the command.
        ssh.args(["-n", "--", &host.address, "/bin/sh -c :"]).stdout(Stdio::null());
        ssh.env("SSH_ASKPASS", folders.data.join("askpass")).env("SSH_ASKPASS_REQUIRE", "force");
        let [phrase, word] = secrets.map(|secret| secret.as_ref().map_or("", Secret::expose));
        let secrets = format!("brine\n{phrase}\n{word}\n").repeat(PROMPTS);
        match Dial(spawn(ssh)?).finish(secrets).await {
            // Another process may have taken the connection's only session.
            Err(_) if self.is_open(folders).await => {}
            Err(error) => return Err(busy::recognize(error, host)),
            Ok(()) => {}
        }
        logins.note(host);
        Ok(())
    }

    /// A socket's path may have only 107 bytes, so `ssh` runs in its folder.
    fn command(&self, folders: &Folders) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(["-S", &self.name]).current_dir(&folders.sockets).env_remove("NOTIFY_SOCKET");
        ssh.stdin(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
        ssh
    }

    async fn is_open(&self, folders: &Folders) -> bool {
        let Ok(folder) = File::open(&folders.sockets) else { return false };
        let path = format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), self.name);
        UnixStream::connect(path).await.is_ok()
    }
}

/// The `ssh` that signs on. It exits once it has left the control master in the background.
struct Dial(Child);

impl Dial {
    async fn finish(mut self, secrets: String) -> Result<()> {
        let mut stdin = self.0.stdin.take().expect("it is piped");
        let mut stderr = self.0.stderr.take().expect("it is piped");
        let (mut tail, mut block) = (Tail::default(), [0; 1024]);
        let status = {
            let feeding = async move { drop(stdin.write_all(secrets.as_bytes()).await) };
            let listening = async {
                while let Ok(bytes @ 1..) = stderr.read(&mut block).await {
                    tail.add(&block[..bytes]);
                }
            };
            let mut talking = std::pin::pin!(async { tokio::join!(feeding, listening) });
            tokio::select! {
                _ = &mut talking => self.0.wait().await?,
                status = self.0.wait() => {
                    let status = status?;
                    if !status.success() {
                        let _ = timeout(GRACE, talking).await;
                    }
                    status
                }
            }
        };
        if !status.success() {
            bail!(tail.after(format!("ssh cannot connect: {}", describe(status))));
        }
        Ok(())
    }
}

/// One that is given up may have started a proxy.
impl Drop for Dial {
    fn drop(&mut self) {
        if let Some(pid) = self.0.id() {
            let _ = killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
        }
    }
}

impl Folders {
    pub(super) fn new(paths: &Paths) -> Self {
        Self {
            sockets: paths.sockets.join("ssh"),
            locks: paths.sockets.join("ssh-sessions"),
            data: paths.data.join("ssh"),
            made: OnceCell::new(),
        }
    }

    async fn make(&self) -> Result<()> {
        let folders = [self.sockets.clone(), self.data.clone(), self.locks.clone()];
        let make = move || {
            for folder in &folders {
                stored::private_dir(folder.parent().unwrap_or(folder))?;
                stored::private_dir(folder)?;
            }
            let askpass = folders[1].join("askpass");
            if stored::read(&askpass)?.as_deref() != Some(ASKPASS.as_bytes()) {
                stored::replace(&askpass, ASKPASS.as_bytes())?;
            }
            fs::set_permissions(&askpass, Permissions::from_mode(0o700))
                .with_context(|| format!("cannot make {} a program", askpass.display()))
        };
        self.made.get_or_try_init(|| blocking(make)).await.copied()
    }

    async fn is_crowded(&self) -> bool {
        let sockets = self.sockets.clone();
        let count = move || fs::read_dir(sockets).map_or(0, Iterator::count);
        blocking(count).await >= KEPT_CONNECTIONS
    }
}

fn spawn(mut ssh: Command) -> Result<Child> {
    ssh.spawn().context("cannot run ssh, the OpenSSH client")
}
