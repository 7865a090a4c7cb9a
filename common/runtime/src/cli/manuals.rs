//! `--generate`: each program writes its own man page and shell completions.

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Arg, Command, Parser, value_parser};
use clap_complete::Shell;

const GENERATE: &str = "generate";

const SEE_ALSO: &str = ".SH \"SEE ALSO\"
brine(1), brine\\-call(1), brine\\-cp(1), brine\\-key(1), brine\\-master(1), brine\\-minion(1), brine\\-run(1)
.PP
The packages install the manual in /usr/share/doc/brine\\-master and /usr/share/doc/brine\\-minion.
";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Manual {
    Man,
    Bash,
    Fish,
    Zsh,
}

/// Parses the command line. With `--generate`, prints the output and exits, as `--help` does.
pub fn parse<Flags: Parser>() -> Flags {
    parse_from(std::env::args_os().collect())
}

/// Like [`parse`], for a command line that starts with the program's name.
pub fn parse_from<Flags: Parser>(words: Vec<OsString>) -> Flags {
    let flag = Arg::new(GENERATE).long(GENERATE).value_name("KIND").exclusive(true);
    let flag = flag.help("Print the man page, or the completions for a shell");
    let mut command = Flags::command().arg(flag.value_parser(value_parser!(Manual)));
    let mut matches = command.try_get_matches_from_mut(words).unwrap_or_else(|why| why.exit());
    if let Some(manual) = matches.remove_one(GENERATE) {
        let written = generate(manual, command).and_then(|text| io::stdout().write_all(&text));
        std::process::exit(written.is_err().into());
    }
    Flags::from_arg_matches_mut(&mut matches).unwrap_or_else(|why| why.format(&mut command).exit())
}

fn generate(manual: Manual, mut command: Command) -> io::Result<Vec<u8>> {
    let (name, mut text) = (command.get_name().to_owned(), Vec::new());
    let shell = match manual {
        Manual::Bash => Shell::Bash,
        Manual::Fish => Shell::Fish,
        Manual::Zsh => Shell::Zsh,
        Manual::Man => {
            clap_mangen::Man::new(command).render(&mut text)?;
            return Ok([&text, SEE_ALSO.as_bytes()].concat());
        }
    };
    clap_complete::generate(shell, &mut command, name, &mut text);
    Ok(text)
}
