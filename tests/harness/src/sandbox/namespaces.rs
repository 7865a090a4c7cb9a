//! Lets a test change the parts of the kernel's state that are in the sandbox's own namespaces.

use std::process::{Command, Stdio};

use super::{CAPABILITIES, PATH, Sandbox};
use crate::Outcome;

/// A capability that the sandbox's root user normally lacks.
#[derive(Clone, Copy)]
pub enum Privilege {
    /// To change the sandbox's packet filter.
    Network,
    /// To mount file systems in the sandbox. This also allows `swapon`, which has no namespace and
    /// which a test must not run.
    Mounts,
}

impl Sandbox {
    /// Like [`command`](Self::command), with a privilege.
    pub fn privileged(&self, privilege: Privilege, program: &str) -> Command {
        let added = match privilege {
            Privilege::Network => "+net_admin,+net_raw",
            Privilege::Mounts => "+sys_admin",
        };
        let mut command = Command::new("nsenter");
        command.args(["--all", "--target", &self.init_pid.expect("it has started").to_string()]);
        command.args(["setpriv", "--bounding-set", &format!("{CAPABILITIES},{added}"), program]);
        command.env_clear().env("PATH", PATH).stdin(Stdio::null());
        command
    }

    /// Like [`sh`](Self::sh), with a privilege.
    #[track_caller]
    pub fn privileged_sh(&self, privilege: Privilege, script: &str) -> String {
        let outcome = Outcome::of(self.privileged(privilege, "sh").args(["-exc", script]));
        outcome.ok().stdout.trim().to_owned()
    }

    /// Makes the sysctls of the sandbox's IPv4 stack writable. All others stay read-only.
    pub fn allow_ipv4_sysctls(&self) {
        let script = "cd /proc/sys/net; mount --bind ipv4 ipv4; mount -o remount,bind,rw ipv4";
        self.privileged_sh(Privilege::Mounts, script);
    }
}
