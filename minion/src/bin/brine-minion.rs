fn main() -> std::process::ExitCode {
    brine_runtime::cli::exit(brine_minion::cli::minion::main())
}
