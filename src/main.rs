fn main() -> std::process::ExitCode {
    vgpuctl::main()
}
