//! Sends readiness, watchdog and stopping notifications to systemd, if it started the daemon.

use std::env;
use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use crate::{logging, terminal};

const VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

#[derive(Clone)]
pub struct Systemd {
    address: Option<SocketAddr>,
    watchdog: Option<Duration>,
    /// The original values of [`VARIABLES`].
    values: [Option<OsString>; 3],
}

impl Systemd {
    /// Takes systemd's variables out of the environment, so that no child process can notify
    /// systemd as the daemon. The `sd-notify` crate could send nothing after that.
    ///
    /// # Safety
    ///
    /// The process must have no other thread.
    #[allow(unsafe_code)]
    pub unsafe fn take_from_environment() -> Self {
        let values = VARIABLES.map(env::var_os);
        let [socket, interval, pid] = values.clone();
        for name in VARIABLES {
            // SAFETY: the caller promises that no other thread reads the environment.
            unsafe { env::remove_var(name) };
        }
        let address = socket.and_then(|socket| match socket.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name).ok(),
            None => SocketAddr::from_pathname(socket).ok(),
        });
        let is_ours = pid.is_none_or(|pid| pid == std::process::id().to_string().as_str());
        let micros = interval.and_then(|micros| micros.to_str()?.parse().ok());
        let watchdog = micros.filter(|&micros| is_ours && micros > 0).map(Duration::from_micros);
        Self { address, watchdog, values }
    }

    /// Logs the line, and shows it in `systemctl status`.
    pub fn ready(&self, line: &str) {
        tracing::info!("{line}");
        logging::enable_rate_limit();
        self.send(&format!("READY=1\nSTATUS={}", terminal::sanitize(line)));
    }

    pub fn stopping(&self) {
        tracing::info!("stopping");
        self.send("STOPPING=1");
    }

    /// Re-executes the program in this process, so that it needs no supervisor and systemd sees the
    /// same service. Returns only on failure.
    pub fn restart_in_place(&self) -> std::io::Error {
        tracing::info!("restarting");
        logging::flush();
        let mut arguments = env::args_os();
        let name = arguments.next().unwrap_or_default();
        // After a package upgrade, the running executable has been deleted.
        let program = env::current_exe().ok().filter(|path| path.exists());
        let variables = VARIABLES.iter().zip(&self.values);
        Command::new(program.unwrap_or_else(|| name.clone().into()))
            .arg0(name)
            .args(arguments)
            .envs(variables.filter_map(|(name, value)| Some((name, value.as_ref()?))))
            .exec()
    }

    /// Pings the watchdog. If the I/O threads stall, the pings stop and systemd restarts the
    /// daemon.
    pub async fn feed_watchdog(self) {
        let Some(limit) = self.watchdog else { return };
        loop {
            self.send("WATCHDOG=1");
            tokio::time::sleep(limit / 3).await;
        }
    }

    fn send(&self, message: &str) {
        let Some(address) = &self.address else { return };
        let sent = UnixDatagram::unbound().and_then(|socket| {
            socket.set_write_timeout(Some(Duration::from_secs(1)))?;
            socket.send_to_addr(message.as_bytes(), address)
        });
        if let Err(error) = sent {
            tracing::warn!("cannot notify systemd: {error}");
        }
    }
}
