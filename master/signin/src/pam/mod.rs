//! The host's users, through PAM. Each check runs in a child process, so that a module that hangs,
//! leaks or crashes cannot harm the master.

mod library;

use std::ffi::CString;
use std::fs::File;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brine_runtime::accounts;
use brine_runtime::config::{Seconds, Settings};
use brine_runtime::process::{Limits, run_blocking};
use serde::{Deserialize, Serialize};

use crate::outcome::{Identity, Refusal};
use crate::section::section;

/// The argument with which this program must call [`run_pam_child`].
pub const PAM_CHILD_FLAG: &str = "--pam-child";

section! {
    "auth.pam.", struct PamSettings {
        /// The PAM service with which `eauth: pam` checks passwords and accounts.
        service: String = String::from("login"),
        /// Seconds after which a check by PAM is given up.
        timeout: Seconds = Seconds::new(20),
    }
}

pub(crate) fn declare(settings: &Settings) -> Result<()> {
    settings.section::<PamSettings>().map(drop)
}

pub(crate) struct Pam {
    service: String,
    timeout: Duration,
}

/// The child's standard input.
#[derive(Serialize, Deserialize)]
struct Question {
    service: String,
    user: String,
    password: String,
    address: String,
}

/// The last line of the child's standard output. Modules may print before it.
#[derive(Serialize, Deserialize)]
enum Answer {
    Accepted { user: String, groups: Vec<String> },
    Denied(String),
    Failed(String),
}

impl Pam {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let PamSettings { service, timeout } = settings.section()?;
        if File::open("/etc/shadow").is_err() {
            tracing::warn!(
                "this user cannot read /etc/shadow, so pam_unix will refuse local users; add it to \
                 the group that can, or use a module such as pam_sss"
            );
        }
        Ok(Self { service, timeout: timeout.0 })
    }

    pub(crate) fn check(
        &self,
        user: &str,
        password: &str,
        from: IpAddr,
    ) -> Result<Identity, Refusal> {
        let question = Question {
            service: self.service.clone(),
            user: user.into(),
            password: password.into(),
            address: from.to_canonical().to_string(),
        };
        let context = || format!("the PAM service {}", self.service);
        match self.ask(&question).with_context(context)? {
            Answer::Accepted { user, groups } => Ok(Identity { user, groups, expires: None }),
            Answer::Denied(why) => Err(Refusal::Denied(why)),
            Answer::Failed(why) => Err(anyhow!(why).context(context()).into()),
        }
    }

    fn ask(&self, question: &Question) -> Result<Answer> {
        // This path works even after an upgrade has replaced the program.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("brine-master").arg(PAM_CHILD_FLAG);
        let limits =
            Limits { timeout: Some(self.timeout), max_bytes: 1 << 20, ..Limits::default() };
        let output = run_blocking(command, serde_json::to_string(question)?, &limits)?;
        let status = output.status.context("it did not answer within auth.pam.timeout")?;
        let last_line =
            output.stdout.split(|&byte| byte == b'\n').rev().find(|line| line.starts_with(b"{"));
        let answer = last_line
            .filter(|_| status.success())
            .and_then(|line| serde_json::from_slice(line).ok());
        answer.with_context(|| format!("its process ended without an answer ({status})"))
    }
}

/// Answers one question from the master.
pub fn run_pam_child() -> Result<()> {
    // A module that crashes must not leave the password in a core file.
    nix::sys::prctl::set_dumpable(false)?;
    let question = serde_json::from_reader(std::io::stdin().lock()).ok();
    let question: Question = question.context("only the master uses this flag")?;
    let answer = answer(&question).unwrap_or_else(|error| Answer::Failed(format!("{error:#}")));
    println!("\n{}", serde_json::to_string(&answer)?);
    Ok(())
}

fn answer(question: &Question) -> Result<Answer> {
    let user = match library::authenticate(question)? {
        Ok(user) => user,
        Err(why) => return Ok(Answer::Denied(why)),
    };
    // A module such as pam_radius may know users that NSS does not.
    let Some(account) = accounts::user(&user)? else {
        return Ok(Answer::Accepted { user, groups: Vec::new() });
    };
    let mut groups = Vec::new();
    for gid in nix::unistd::getgrouplist(&CString::new(account.name.as_str())?, account.gid)? {
        groups.extend(accounts::group_by_id(gid)?.map(|group| group.name));
    }
    Ok(Answer::Accepted { user: account.name, groups })
}
