fn main() -> std::process::ExitCode {
    vgpuctl::cli::main()
}
