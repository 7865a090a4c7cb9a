fn main() -> std::process::ExitCode {
    brine_runtime::cli::exit(brine_master::cli::cp::main())
}
