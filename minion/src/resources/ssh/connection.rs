//! The shared connection to one host: an OpenSSH control master, which exits by itself when idle.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::config::{Paths, Secret};
use brine_runtime::daemon::blocking;
use brine_runtime::process::{Child, Isolation, StderrTail, describe_exit};
use brine_runtime::storage;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::time::timeout;

use super::admission::{self, AdmissionQueue, LastLogins, OpenError};
use super::script::Script;
use super::session::{Session, timeout_message};
use crate::resources::readers::roster::SshHost;

/// Kept below the ten sessions per connection that `sshd` allows by default.
const MAX_SESSIONS: usize = 8;

/// Each open connection is a process. Beyond this many, new connections close soon after use.
const MAX_PERSISTENT_CONNECTIONS: usize = 256;

/// How long to keep reading standard error after `ssh` has failed.
const STDERR_GRACE: Duration = Duration::from_millis(250);

/// Passed first. `ssh` uses the first value of an option, so these override the roster and
/// `ssh_config`.
const FIXED_OPTIONS: [&str; 7] = [
    "NoHostAuthenticationForLocalhost=no",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ControlMaster=auto",
    "NumberOfPasswordPrompts=1",
    "ClearAllForwardings=yes",
    "EscapeChar=none",
];

/// Passed last, so the roster can override them.
const DEFAULT_OPTIONS: [&str; 5] = [
    "StrictHostKeyChecking=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ServerAliveInterval=15",
    "LogLevel=ERROR",
];

/// An askpass script that reads the secrets from the standard input of `ssh`, so that they are
/// never in an argument, variable or file. The `ssh` for a jump host has a different input and gets
/// no secrets.
const ASKPASS: &str = r#"#!/bin/sh
IFS= read -r mark && [ "$mark" = brine ] && IFS= read -r phrase && IFS= read -r word || exit 1
case $1 in
    'Enter passphrase for '*) secret=$phrase;;
    *[Pp]assword*) secret=$word;;
    *) exit 1;;
esac
[ -n "$secret" ] && printf '%s\n' "$secret"
"#;

/// How many prompts can be answered. `ssh` prompts once for each encrypted key and each password
/// method.
const MAX_PROMPTS: usize = 16;

pub(super) struct SshDirs {
    sockets: PathBuf,
    locks: PathBuf,
    pub(super) data: PathBuf,
    created: OnceCell<()>,
}

pub(super) struct Connection {
    /// The file name of the control socket.
    name: String,
    pub(super) session_slots: Arc<Semaphore>,
    /// What `uname -sm` printed, if that was not this host's.
    pub(super) platform: std::sync::Mutex<Option<String>>,
    pub(super) is_suspect: AtomicBool,
    pub(super) admission_queue: AdmissionQueue,
    connect_lock: Mutex<()>,
}

/// The connection's name: a hash of the host's id, address and options, so that an edited roster
/// entry gets a new connection.
pub(super) fn name(host: &SshHost) -> String {
    let identity = format!("{}\n{}\n{}", host.id, host.address, host.options.join("\n"));
    blake3::hash(identity.as_bytes()).to_hex()[..32].to_owned()
}

impl Connection {
    pub(super) fn new(name: String, dirs: &SshDirs) -> Self {
        Self {
            admission_queue: AdmissionQueue::new(dirs.locks.join(&name)),
            name,
            session_slots: Semaphore::new(MAX_SESSIONS).into(),
            platform: Default::default(),
            is_suspect: false.into(),
            connect_lock: Mutex::new(()),
        }
    }

    /// Opens a shell on the host, ready for the script's body. On error, nothing has run.
    pub(super) async fn open(
        &self,
        dirs: &SshDirs,
        logins: &LastLogins,
        host: &SshHost,
        script: &Script,
    ) -> Result<Session, OpenError> {
        dirs.create().await?;
        let attempt = async || {
            self.connect(dirs, logins, host).await?;
            let mut ssh = self.command(dirs);
            // If the control master is gone, `ssh` must fail rather than connect directly with
            // different options.
            ssh.args(["-F", "/dev/null", "-T", "-o", "ProxyCommand=false", "-o", "LogLevel=ERROR"]);
            ssh.args(["--", &host.address, "/bin/sh"]).stdout(Stdio::piped());
            Ok::<_, OpenError>(Session::open(spawn(ssh)?, script).await)
        };
        let attempts = async {
            match attempt().await? {
                // The connection closed while idle, or had broken undetected. Reconnect once.
                Err(_) if !self.is_open(dirs).await => attempt().await?,
                session => session,
            }
        };
        timeout(host.timeout, attempts).await.map_err(|_| anyhow!(timeout_message(host)))?
    }

    /// Stops using this connection for new sessions. It closes once its running commands end.
    pub(super) async fn retire(&self, dirs: &SshDirs, host: &SshHost) {
        let mut ssh = self.command(dirs);
        ssh.args(["-F", "/dev/null", "-O", "stop", "--", &host.address]);
        // This fails harmlessly if another process has already stopped it.
        ssh.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if let Ok(mut ssh) = spawn(ssh) {
            let _ = timeout(host.timeout, ssh.wait()).await;
        }
    }

    async fn connect(
        &self,
        dirs: &SshDirs,
        logins: &LastLogins,
        host: &SshHost,
    ) -> Result<(), OpenError> {
        let _guard = self.connect_lock.lock().await;
        if self.is_open(dirs).await {
            return Ok(());
        }
        let secrets = [&host.passphrase, &host.password];
        let has_secret = secrets.iter().any(|secret| secret.is_some());
        let dynamic_options = [
            format!("BatchMode={}", if has_secret { "no" } else { "yes" }),
            format!("ControlPersist={}", if dirs.has_too_many_sockets().await { 2 } else { 60 }),
        ];
        let options = dynamic_options.iter().map(String::as_str).chain(FIXED_OPTIONS);
        let options = options.chain(host.options.iter().map(String::as_str)).chain(DEFAULT_OPTIONS);
        let mut ssh = self.command(dirs);
        ssh.args(options.flat_map(|option| ["-o", option]));
        // `-n` keeps the secrets from being forwarded as the command's input.
        ssh.args(["-n", "--", &host.address, "/bin/sh -c :"]).stdout(Stdio::null());
        ssh.env("SSH_ASKPASS", dirs.data.join("askpass")).env("SSH_ASKPASS_REQUIRE", "force");
        let [passphrase, password] =
            secrets.map(|secret| secret.as_ref().map_or("", Secret::expose));
        let secrets = format!("brine\n{passphrase}\n{password}\n").repeat(MAX_PROMPTS);
        match LoginProcess(spawn(ssh)?).finish(secrets).await {
            // Another process may have taken the connection's only session.
            Err(_) if self.is_open(dirs).await => {}
            Err(error) => return Err(admission::classify_error(error, host)),
            Ok(()) => {}
        }
        logins.record(host);
        Ok(())
    }

    /// Builds an `ssh` command that runs in the socket directory, because a socket path is limited
    /// to 107 bytes.
    fn command(&self, dirs: &SshDirs) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(["-S", &self.name]).current_dir(&dirs.sockets).env_remove("NOTIFY_SOCKET");
        ssh.stdin(Stdio::piped()).stderr(Stdio::piped());
        ssh
    }

    async fn is_open(&self, dirs: &SshDirs) -> bool {
        let Ok(dir) = File::open(&dirs.sockets) else { return false };
        let path = format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), self.name);
        UnixStream::connect(path).await.is_ok()
    }
}

/// The `ssh` process that logs in. It exits once the control master is running in the background.
struct LoginProcess(Child);

impl LoginProcess {
    async fn finish(mut self, secrets: String) -> Result<()> {
        let mut stdin = self.0.stdin.take().expect("it is piped");
        let mut stderr = self.0.stderr.take().expect("it is piped");
        let (mut tail, mut block) = (StderrTail::default(), [0; 1024]);
        let status = {
            let write_stdin = async move { drop(stdin.write_all(secrets.as_bytes()).await) };
            let read_stderr = async {
                while let Ok(bytes @ 1..) = stderr.read(&mut block).await {
                    tail.push(&block[..bytes]);
                }
            };
            let mut pipes = std::pin::pin!(async { tokio::join!(write_stdin, read_stderr) });
            tokio::select! {
                _ = &mut pipes => self.0.wait().await?,
                status = self.0.wait() => {
                    let status = status?;
                    if !status.success() {
                        let _ = timeout(STDERR_GRACE, pipes).await;
                    }
                    status
                }
            }
        };
        if !status.success() {
            bail!(tail.append_to(format!("ssh cannot connect: {}", describe_exit(status))));
        }
        Ok(())
    }
}

impl SshDirs {
    pub(super) fn new(paths: &Paths) -> Self {
        Self {
            sockets: paths.sockets.join("ssh"),
            locks: paths.sockets.join("ssh-sessions"),
            data: paths.data.join("ssh"),
            created: OnceCell::new(),
        }
    }

    async fn create(&self) -> Result<()> {
        let dirs = [self.sockets.clone(), self.data.clone(), self.locks.clone()];
        let create = move || {
            for dir in &dirs {
                storage::private_dir(dir.parent().unwrap_or(dir))?;
                storage::private_dir(dir)?;
            }
            let askpass = dirs[1].join("askpass");
            if storage::read(&askpass)?.as_deref() != Some(ASKPASS.as_bytes()) {
                storage::replace(&askpass, ASKPASS.as_bytes())?;
            }
            fs::set_permissions(&askpass, Permissions::from_mode(0o700))
                .with_context(|| format!("cannot make {} executable", askpass.display()))
        };
        self.created.get_or_try_init(|| blocking(create)).await.copied()
    }

    async fn has_too_many_sockets(&self) -> bool {
        let sockets = self.sockets.clone();
        let count = move || fs::read_dir(sockets).map_or(0, Iterator::count);
        blocking(count).await >= MAX_PERSISTENT_CONNECTIONS
    }
}

/// Dropping the result kills the process group, since a login may have started a proxy.
fn spawn(ssh: Command) -> Result<Child> {
    Child::spawn(ssh, Isolation::Group).context("cannot run ssh, the OpenSSH client")
}
