//! Starts the agent on a host, and first copies it there if necessary. That takes only a POSIX
//! shell and its usual tools.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::keyed_semaphore::KeyedSemaphore;
use brine_runtime::locked::Locked;
use brine_runtime::process::StderrTail;
use brine_system::command::{Exit, ProcessSpec, Program};
use brine_wire::value::from_value;

use super::Ssh;
use super::agent::{Agent, Reply};
use super::builds::{Build, BuildFile, LOADER, PROGRAM};
use super::script::{Script, quote};
use super::session::timeout_message;
use crate::resources::agent::protocol::{Identity, Order, ToAgent, VERSION};
use crate::resources::agent::{FLAG, UPLOAD_PREFIX};
use crate::resources::readers::roster::SshHost;

/// One upload at a time to each account, which several roster entries may share.
static UPLOADS: LazyLock<KeyedSemaphore<String>> = LazyLock::new(|| KeyedSemaphore::new(1));

/// Runs the build `$build` if one of the directories in `$@` has it. Otherwise it reports the first
/// in which a program can be stored and run. No other user may be able to change or replace it.
const LAUNCH: &str = r#"platform=$(uname -sm) own=brine-agent-$(id -u)
[ "$platform" = "Linux $machine" ] || { report "platform $platform"; exit; }
is_private() {
    { [ -O "$1" ] || [ -k "$1" ]; } && [ ! -h "$1/$own" ] && [ -O "$1/$own" ] &&
        case $(ls -ld "$1/$own") in drwx--[-S]---*) true;; *) false;; esac
}
for base do
    dir=$base/$own/$build
    [ -n "$build" ] && [ -x "$dir/$program" ] && is_private "$base" || continue
    report started
    [ ! -e "$dir/$loader" ] || exec "$dir/$loader" --library-path "$dir/lib" "$dir/$program" "$flag"
    exec "$dir/$program" "$flag"
done
umask 077
for base do
    probe=$base/$own/probe-$$
    mkdir -p "$base/$own" && is_private "$base" || continue
    echo '#!/bin/sh' >"$probe" && chmod 700 "$probe" && "$probe" </dev/null; status=$?
    rm -f "$probe"
    [ $status != 0 ] || { report "directory $base/$own"; exit; }
done 2>/dev/null
report nowhere"#;

const UPLOAD: &str = r#"umask 077; mkdir -p "${file%/*}"; report ready
cat >"$file" && chmod 700 "$file"; report "$(wc -c <"$file")""#;

/// Given the upload, the build's directory, the program and the loader, installs the upload if its
/// program runs.
const INSTALL: &str = r#"if [ -e "$1/$4" ]; then "$1/$4" --library-path "$1/lib" "$1/$3" --version
else "$1/$3" --version; fi || exit
[ -d "$2" ] || mv "$1" "$2"; rm -rf "$1""#;

const REMOVE: &str = r#"rm -rf "$1""#;

enum Launch {
    Started(Box<Agent>),
    /// The build is there, and does not run or has other content.
    Broken(Error),
    /// The build is not there, and can be put in this directory.
    Missing(String),
    /// The host needs the build for this `uname -sm`.
    Platform(String),
}

impl Ssh {
    /// Starts an agent, which has proven that it is this minion's build.
    pub(crate) async fn start_agent(&self, host: &SshHost) -> Result<Agent> {
        let connection = self.connection(host);
        let known = connection.platform.locked().clone();
        let mut build = self.build(known).await?;
        let mut launch = self.launch(host, &build, true).await?;
        if let Launch::Platform(platform) = launch {
            build = self.build(Some(platform.clone())).await?;
            *connection.platform.locked() = Some(platform);
            launch = self.launch(host, &build, true).await?;
        }
        if let Launch::Started(agent) = launch {
            return Ok(*agent);
        }
        let _upload =
            UPLOADS.acquire(format!("{:?}", (&host.address, &host.options, &host.sudo))).await;
        let (launch, is_broken) = match self.launch(host, &build, true).await? {
            Launch::Broken(_) => (self.launch(host, &build, false).await?, true),
            other => (other, false),
        };
        let launch = match launch {
            Launch::Missing(dir) => {
                self.install(host, &build, &dir, is_broken).await?;
                self.launch(host, &build, true).await?
            }
            other => other,
        };
        match launch {
            Launch::Started(agent) => Ok(*agent),
            Launch::Broken(why) => {
                self.0.builds.forget(&build);
                Err(why.context("Brine's agent does not start on the host"))
            }
            _ => bail!("Brine's agent was copied to the host, and is not found there"),
        }
    }

    async fn build(&self, platform: Option<String>) -> Result<Arc<Build>> {
        let ssh = self.clone();
        blocking(move || ssh.0.builds.get(platform.as_deref())).await
    }

    async fn launch(&self, host: &SshHost, build: &Build, may_start: bool) -> Result<Launch> {
        let variables = [
            ("build", if may_start { build.name.as_str() } else { "" }),
            ("machine", build.machine.as_str()),
            ("program", PROGRAM),
            ("loader", LOADER),
            ("flag", FLAG),
        ];
        let bases = match &host.thin_dir {
            Some(dir) if dir.starts_with('/') => quote(dir),
            Some(dir) => format!(r#""$HOME"/{}"#, quote(dir.trim_start_matches("~/"))),
            None => r#""${HOME:-/var}/.cache" /var/tmp /tmp /dev/shm"#.into(),
        };
        let lines = format!("set -- {bases}\n{LAUNCH}");
        let script = Script::streaming(&variables, &lines, host.sudo.as_deref());
        let (mut session, permits) = self.open(host, &script).await?;
        let report = session.begin(&script, host).await?;
        Ok(match report.split_once(' ') {
            Some(("platform", platform)) => Launch::Platform(platform.into()),
            Some(("directory", dir)) if dir.len() < 4096 => Launch::Missing(dir.into()),
            None if report == "started" => {
                let (pipes, stderr) = session.into_pipes();
                let mut agent = Agent::new(pipes, stderr, permits, host.timeout);
                let verified = tokio::time::timeout(host.timeout, verify(&mut agent, build)).await;
                match verified.unwrap_or_else(|_| Err(anyhow!(timeout_message(host)))) {
                    Ok(()) => Launch::Started(agent.into()),
                    Err(why) => Launch::Broken(why),
                }
            }
            _ => bail!(
                "the host has no private directory in which a program can be stored and run; name \
                 one with `thin_dir` in the roster, which the user owns and is not mounted noexec"
            ),
        })
    }

    /// Uploads the program, and its libraries only if it does not run with the host's own.
    async fn install(
        &self,
        host: &SshHost,
        build: &Build,
        dir: &str,
        is_broken: bool,
    ) -> Result<()> {
        let upload = format!("{dir}/{UPLOAD_PREFIX}{:x}", u64::from_le_bytes(brine_wire::random()));
        let target = format!("{dir}/{}", build.name);
        if is_broken {
            self.run_internal(host, Program::script(REMOVE, &[&target])).await?;
        }
        let (program, libraries) = build.files.split_at(1);
        let mut outcome = Ok(());
        for files in [program, libraries].into_iter().filter(|files| !files.is_empty()) {
            outcome = self.upload(host, files, &upload).await;
            if outcome.is_err() {
                break;
            }
            let program = Program::script(INSTALL, &[&upload, &target, PROGRAM, LOADER]);
            let spec = ProcessSpec { program, timeout: Some(host.timeout), ..Default::default() };
            let Exit { status, output: [_, errors], .. } = self.spec(host, &spec).await?;
            if status == Some(0) {
                return Ok(());
            }
            let mut tail = StderrTail::default();
            tail.push(&errors);
            outcome = Err(anyhow!(tail.append_to("Brine's agent does not run on the host".into())));
        }
        self.0.builds.forget(build);
        let _ = self.run_internal(host, Program::script(REMOVE, &[&upload])).await;
        outcome
    }

    async fn upload(&self, host: &SshHost, files: &[Arc<BuildFile>], dir: &str) -> Result<()> {
        for file in files {
            let path = format!("{dir}/{}", file.path);
            let script = Script::streaming(&[("file", &path)], UPLOAD, host.sudo.as_deref());
            let (mut session, _permits) = self.open(host, &script).await?;
            session.begin(&script, host).await?;
            let sent = session.upload(file, &script, host).await;
            sent.with_context(|| format!("cannot copy Brine's agent to {path}"))?;
        }
        Ok(())
    }
}

async fn verify(agent: &mut Agent, build: &Build) -> Result<()> {
    let files = Vec::from_iter(build.files.iter().map(|file| file.path.clone()));
    let heartbeat_ms = agent.heartbeat().as_millis() as u64;
    agent.send(&ToAgent::Order(Order::Hello { files, heartbeat_ms }), &[]).await?;
    let Reply::Done(Ok(identity)) = agent.receive().await? else { bail!("it gave no identity") };
    let Identity { version, hashes } =
        from_value(identity.value).ok().context("it gave no identity")?;
    ensure!(version == VERSION, "it is not of release {VERSION}");
    // The libraries are there only on a host that needs them.
    let is_intact = |(file, hash): (&Arc<BuildFile>, &Option<String>)| {
        hash.as_ref().map_or(file.path != PROGRAM, |hash| *hash == file.hash)
    };
    let is_whole =
        hashes.len() == build.files.len() && build.files.iter().zip(&hashes).all(is_intact);
    ensure!(is_whole, "its files do not have their hashes");
    Ok(())
}
