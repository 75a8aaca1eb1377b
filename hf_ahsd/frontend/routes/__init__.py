"""The routes by which users' calls reach AHSD."""
