Marks this folder as swiftguard's, so that its sitecustomize can find the one that it hides.
