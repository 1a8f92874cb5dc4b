from speakerver.cli import main

main()
