//! What a host's `/bin/sh` is given to read. All of it goes by standard input: the login shell,
//! which may be of any kind, is told only to run `/bin/sh`.
//!
//! The shell says where it is by lines that start with a mark, since a login may print anything:
//!
//! | After the mark | On | When |
//! | --- | --- | --- |
//! | Nothing | Both streams | It runs as the right user, and waits for the body. |
//! | A pid, or a refusal | Standard output | The command starts, or does not. |
//! | A status | Both streams | The command has ended. |

use anyhow::{Result, ensure};

use crate::functions::{Launch, Program};

/// A service account's shell refuses every command.
const OWN_SHELL: &str = r#"case ${SHELL-} in
    *nologin | *false | '') brine_shell=/bin/sh;;
    *) brine_shell=$SHELL;;
esac"#;

/// The login has read the startup files, and what they print at a second reading would be part of the
/// command's output. Bash reads `~/.bashrc` if it is the first shell under `sshd`.
const NO_STARTUP_FILES: &str = "unset BASH_ENV; export SHLVL=2";

/// The same for the shells that read files at every start. Fish has its flag since 3.3.
const OWN_SHELL_FLAGS: &str = r#"case $brine_shell in
    *zsh | *csh) brine_flags=-f;;
    *fish) "$brine_shell" -N -c true </dev/null >/dev/null && brine_flags=-N;;
esac"#;

const CLEAN_ENV: &str = r#"for brine_name in $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p')
do command unset "$brine_name"; done"#;

pub(super) struct Script {
    pub(super) mark: Vec<u8>,
    pub(super) greeting: String,
    pub(super) body: String,
}

impl Script {
    /// `sudo` is whom the roster says to become.
    pub(super) fn new(launch: &Launch, sudo: Option<&str>) -> Result<Self> {
        let nonce = u64::from_le_bytes(brine_wire::random());
        // It is spelled with an escape, so that no listing of processes can hold the mark itself.
        let say = format!(r"printf '\001brine-{nonce:016x}%s\n'");
        let mut greeting = format!("{say} ''; {say} '' >&2; exec /bin/sh");
        if launch.user.is_some() || launch.group.is_some() {
            greeting = as_user(launch.user.as_deref(), launch.group.as_deref(), &greeting);
        }
        if let Some(user) = sudo {
            greeting =
                format!("exec sudo -n -H -u {} /bin/sh -c {}", quote(user), quote(&greeting));
        }
        let body = body(launch, &say)?;
        ensure!(
            !body.contains('\0') && !greeting.contains('\0'),
            "an argument holds a NUL character, which cannot be sent over ssh"
        );
        let mark = format!("\x01brine-{nonce:016x}").into_bytes();
        Ok(Self { mark, greeting: greeting + "\n", body })
    }
}

/// Root may have no `sudo`, and whoever is that user already needs none.
fn as_user(user: Option<&str>, group: Option<&str>, then: &str) -> String {
    let user = user.map_or(r#""$(id -un)""#.into(), quote);
    let is_group =
        group.map_or(String::new(), |to| format!(r#"&& [ "$(id -gn)" = {} ]"#, quote(to)));
    let group = group.map_or(String::new(), |to| format!("-g {}", quote(to)));
    format!(
        r#"if [ "$(id -un)" = {user} ] {is_group}; then set --
elif [ "$(id -u)" = 0 ] && command -v runuser >/dev/null; then set -- runuser -u {user} {group} --
else set -- sudo -n -H -u {user} {group} --
fi; exec "$@" /bin/sh -c {}"#,
        quote(then)
    )
}

/// It is one compound command, so no part runs unless all has arrived. `sshd` gives a session a
/// process group of its own, and any further line of input kills that. The input's end does not:
/// a command outlives a broken connection.
fn body(launch: &Launch, say: &str) -> Result<String> {
    let feed = match &launch.input {
        Some(text) => format!("printf %s {} |", quote(text)),
        None => "exec </dev/null;".into(),
    };
    let start = match launch.background {
        true => format!(r#""$@" </dev/null >/dev/null 2>&1 & {say} $!"#),
        false => format!(r#"{say} $$; exec "$@""#),
    };
    let (prepare, start) = (preparation(launch, say)?, quote(&start));
    let errors = if launch.merge_errors { 1 } else { 4 };
    Ok(format!(
        r#"{{ exec 3<&0 4>&2 2>/dev/null
(read -r brine_line <&3 && kill -s KILL 0) >/dev/null 4>&- &
brine_warden=$!
{feed} (
{prepare}
exec /bin/sh -c {start} sh "$@" 2>&{errors} 3<&- 4>&-
)
brine_status=$?
kill $brine_warden; {say} $brine_status; {say} $brine_status >&4; exit; }}
"#
    ))
}

/// Lines that set up the process, and leave the command's words in `$@`.
fn preparation(launch: &Launch, say: &str) -> Result<String> {
    let or_refuse = |why: String| format!("|| {{ {say} {}; exit; }}", quote(&why));
    let mut lines = vec![OWN_SHELL.to_owned(), OWN_SHELL_FLAGS.into(), NO_STARTUP_FILES.into()];
    lines.push(match &launch.cwd {
        Some(cwd) => {
            let why = format!("`cwd` must be the absolute path of a folder, and {cwd:?} is not");
            ensure!(cwd.starts_with('/'), why);
            format!("cd {} {}", quote(cwd), or_refuse(why))
        }
        None => "cd || cd /".into(),
    });
    lines.extend(launch.umask.map(|mask| format!("umask {mask:03o}")));
    lines.extend(launch.clean_env.then(|| CLEAN_ENV.into()));
    for (name, value) in &launch.env {
        let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let starts_well = name.starts_with(|c: char| !c.is_ascii_digit());
        ensure!(is_word && starts_well, "over ssh, `env` cannot have the name {name:?}");
        let why = format!("the host's shell does not let `env` set {name}");
        lines.push(format!("command export {name}={} {}", quote(value), or_refuse(why)));
    }
    if let Some(first) = &launch.prepend_path {
        lines.push(format!(r#"export PATH={}:"${{PATH:-/usr/bin:/bin}}""#, quote(first)));
    }
    let (words, program) = match &launch.program {
        Program::Words(words) => {
            (Vec::from_iter(words.iter().map(|word| quote(word))).join(" "), words.first())
        }
        Program::Line { shell, line } => {
            let program =
                shell.as_deref().map_or(r#""$brine_shell" ${brine_flags-}"#.into(), quote);
            (format!("{program} -c {}", quote(line)), shell.as_ref())
        }
    };
    lines.push(format!("set -- {words}"));
    if let Some(program) = program {
        let why = format!("cannot run {program:?}: the host has no such program");
        lines.push(format!(r#"command -v -- "$1" >/dev/null {}"#, or_refuse(why)));
    }
    Ok(lines.join("\n"))
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
