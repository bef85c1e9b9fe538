from headrace.launch.cli import main

main()
