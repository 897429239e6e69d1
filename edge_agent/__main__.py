from edge_agent.cli import main

main(prog_name="treecast-agent")
