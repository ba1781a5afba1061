"""The nodes that have joined: who they are, how they link, and what they pin."""
