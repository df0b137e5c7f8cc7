from swiftguard.cli import main

main()
