fn main() -> std::process::ExitCode {
    brine_common::cli::exit(brine_minion::commands::call::main())
}
