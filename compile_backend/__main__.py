from accelerate_awq.cli import main

main()
